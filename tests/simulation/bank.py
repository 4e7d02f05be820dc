"""The world outside, which knows nothing of the runtime and outlives every worker."""

from collections import Counter


class Bank:
    """Like Stripe, it answers a known idempotency key as before, even if that was refunded.

    The first refund or mail of each name in `flaky` fails.
    """

    def __init__(self, flaky):
        self.charges, self.refunded, self.mails = {}, set(), {}
        self.requests, self._flaky = Counter(), set(flaky)

    def charge(self, name, key):
        self.requests["charge", name, key] += 1
        return f"paid:{self.charges.setdefault(key, name)}"

    def refund(self, name, key):
        self._fail_once(name)
        self.requests["refund", name, key] += 1
        if key in self.charges:
            assert self.charges[key] == name
            self.refunded.add(key)

    def mail(self, name, key):
        self._fail_once(name)
        self.requests["mail", name, key] += 1
        self.mails[key] = name

    def _fail_once(self, name):
        if name in self._flaky:
            self._flaky.remove(name)
            raise OSError("503")

    def paid(self, names):
        return {
            key: it for key, it in self.charges.items() if it in names and key not in self.refunded
        }

    def effects(self, names):
        """In the words of the tools' results."""
        paid = [f"paid:{name}" for name in self.paid(names).values()]
        return sorted(paid + [f"queued:{name}" for name in self.mails.values() if name in names])
