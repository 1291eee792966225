"""Whether the credentials are those of the account that a memory belongs to. Only salted, slow digests are kept."""

import hashlib

from rowferry.core.errors import Question, asking
from rowferry.core.retry import CREDENTIALS_REFUSED
from rowferry.core.values import to_json
from rowferry.job.job import Job
from rowferry.state.database import Statement
from rowferry.state.store import Store, setting

KEPT_ACCOUNTS = 20
ROUNDS = 2000


class Account:
    def __init__(self, job: Job, store: Store) -> None:
        self._job, self._store = job, store
        self._accepted = store.facet("accounts", list[str])
        self._digest = ""
        if credentials := job.identity.account:
            self._digest = hashlib.pbkdf2_hmac("sha256", to_json(credentials), store.id.encode(), ROUNDS).hex()[:32]

    @property
    def is_accepted(self) -> bool:
        return self._digest in (self._accepted or ())

    @property
    def is_in_doubt(self) -> bool:
        """Whether these may be another account's credentials, with nothing to say that they are not."""
        if self.is_accepted or self._accepted is None or self._job.state.account or self._job.lacks_credentials:
            return False
        return not self._was_refused()

    def accepting(self, is_vouched: bool, alone: bool = False) -> list[Statement]:
        """`is_vouched` if the user has said that it is the same account; `alone` if nothing ties it to earlier ones."""
        if self._job.lacks_credentials:  # the workers will compare theirs, unless there is nothing to ask
            return [setting("accounts", None)] if is_vouched or alone or self._was_refused() else []
        if self.is_accepted:
            return []
        earlier = [] if alone and not is_vouched else self._accepted or []
        return [setting("accounts", [*earlier, self._digest][-KEPT_ACCOUNTS:])]

    def _was_refused(self) -> bool:
        run = self._store.latest_accepted_run()
        return run is not None and CREDENTIALS_REFUSED in (run.halt_reason or "")


def other_account(command: str, sends: bool) -> Question:
    harm = "it would not get the rows that were sent" if sends else "its older rows would not be read"
    return asking(
        f"The credentials are not those of the last run. If they are another account's, {harm}.",
        {
            f"{command} --keep-state": "they are the same account's",
            f"{command} --again": "another account: it gets a memory of its own, and the old one is kept",
            "state: {account: NAME}": "in the job, if the credentials change from run to run",
        },
    )
