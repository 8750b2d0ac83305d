"""What the report tells a reader who has not seen this suite."""

from ioi_circuit import BACKUP_NAME_MOVERS, NAME_MOVERS

from gps_metrics import Introduction


def _named(heads) -> str:
    return ", ".join(map(str, heads))


def pytest_circuit_introduction() -> Introduction:
    return Introduction(
        title="Self-repair in GPT-2",
        paragraphs=[
            "Three heads write the answer in indirect object identification, and the model does"
            " nearly as well without them. This suite compares what they write with what their"
            ' ablation costs, and finds who makes up for them. The "published" figures are from'
            " Wang et al. 2022 and McDougall et al. 2023."
        ],
        example={
            "prompt": "When Anna and Ben arrived at the park, Ben gave a key to",
            "answer, foil": "Anna, Ben",
        },
        result="R4",
        answers={
            "Does an ablation show what a head does?": {
                f"Not here: the name movers ({_named(NAME_MOVERS)}) write the answer, and are"
                " hardly missed.": ["R2", "R3"]
            },
            "Who makes up for them?": {
                "The negative name mover L10H7, which opposed them, lets up.": ["R4", "R5"],
                f"The backups ({_named(BACKUP_NAME_MOVERS)}) together supply a large share.": [
                    "R6"
                ],
            },
        },
        terms={
            "name mover": "A head that copies the answer. A negative one lowers it instead.",
            "backup": "A head that copies the answer more once the name movers are ablated.",
            "gain": "A part's direct effect with the name movers ablated, less that without.",
        },
    )
