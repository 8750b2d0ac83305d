"""What the report tells a reader who has not seen this suite."""

from gps_metrics import Introduction


def pytest_circuit_introduction() -> Introduction:
    return Introduction(
        title="Steering a chat model toward the sea",
        paragraphs=[
            "One direction in layer 16 tells sentences about the sea from others."
            " This suite adds it at every token, and judges the replies to 20 requests that do not"
            " mention the sea. The tables under the claims have every reply."
        ],
        result="S1",
        answers={
            "Does the direction steer what the model writes?": {
                "Yes, and random ones do not.": ["S1", "S2", "S3"],
                "It costs little.": ["S4", "S5"],
            }
        },
        terms={"mentions the sea": 'The reply has one of a fixed list of words, such as "waves".'},
    )
