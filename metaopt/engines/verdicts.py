"""Which engine took a job, and why the faster ones did not."""

from metaopt.engines.job import Job, Unsupported


class Verdicts:
    """The latest of each engine."""

    def __init__(self) -> None:
        self.reasons: dict[str, str | None] = {}

    def accept(self, name: str) -> None:
        self.reasons[name] = None

    def decline(self, name: str, refusal: Unsupported, is_required: bool = False) -> None:
        if is_required:
            raise ValueError(f'engine="{name}" cannot run this: {refusal}') from refusal.__cause__
        self.reasons[name] = str(refusal)

    def report(self, subject: str, remark: str) -> list[str]:
        chosen = next((name for name, why in self.reasons.items() if why is None), "loop")
        refusals = [f"  not {name}: {why}" for name, why in self.reasons.items() if why]
        return [f"{subject}: {chosen}{remark}", *refusals]


def check_no_obstacle(job: Job) -> None:
    if obstacle := job.survey.find_obstacle():
        raise Unsupported(obstacle)
