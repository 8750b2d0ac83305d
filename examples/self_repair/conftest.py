"""What the report tells a reader who has not seen this suite."""

from gps_metrics import Introduction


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
                "Not here: the name movers (L9H9, L9H6, L10H0) write the answer, and are"
                " hardly missed.": ["R2", "R3"]
            },
            "Who makes up for them?": {
                "The negative name movers, summed, oppose the answer less.": ["R4", "R5"],
                "Eight backups together supply a large share: L10H10, L10H2, L11H2, L10H6, L10H1,"
                " L11H9, L9H7 and L9H0.": ["R6"],
            },
        },
        terms={
            "name mover": "A head that copies the answer. A negative one lowers it instead.",
            "backup": "A head that copies the answer more once the name movers are ablated.",
            "gain": "A part's direct effect with the name movers ablated, less that without.",
        },
    )
