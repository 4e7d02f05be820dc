"""The journal of calls on a durable store. None of it is loaded until such a store is used."""
