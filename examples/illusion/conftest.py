"""What the report tells a reader who has not seen this suite."""

from gps_metrics import Introduction


def pytest_circuit_introduction() -> Introduction:
    return Introduction(
        title="The subspace illusion in GPT-2",
        paragraphs=[
            "A trained direction can change the answer at a place that plays no part in it. It"
            " joins a part that knows the difference between the prompts, and that nothing reads,"
            ' to a part that is read, and that the prompts leave alone. The "published" figures'
            " are from Makelov, Lange and Nanda 2023 (arXiv 2311.17030), on other pairs."
        ],
        example={
            "clean": "When Anna and Ben arrived at the park, Ben gave a key to",
            "corrupted": "When Anna and Ben arrived at the park, Anna gave a key to",
            "answer, foil": "Anna, Ben",
        },
        result="M5",
        answers={
            "Does MLP 8 hold which name is the answer?": {
                "A direction in it seems to.": ["M1", "M2"],
                "But it depends on a part that the model never reads.": ["M3", "M4", "M5"],
            }
        },
        terms={"down projection": "The matrix that turns an MLP's neurons into its output."},
    )
