def disable_progress_bars():
    pass


enable_progress_bars = disable_progress_bars
