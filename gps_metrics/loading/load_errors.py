"""Whatever goes wrong in transformers' loaders, as one error with its remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten

from huggingface_hub import get_hf_file_metadata, get_token, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from gps_metrics.data.checkpoints import TrainerFolder
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import is_path
from gps_metrics.engine.memory import is_out_of_memory
from gps_metrics.engine.numerics.settings import quiet_transformers

_SECONDS_TO_WAIT = 10


@contextmanager
def one_message(name: str) -> Iterator[None]:
    """Within this block, any failure to load the model `name` is a `CircuitError`."""
    try:
        with quiet_transformers():
            yield
    except CircuitError:
        raise
    except Exception as error:
        fact = shorten(str(error).strip().partition("\n")[0], 300).rstrip(".:")
        refusal = _refusal(name, error) or (isinstance(error, OSError) and refusal_by_the_hub(name))
        message = refusal or f"it could not be loaded ({fact}). {_remedy(name, error)}"
        raise CircuitError(f"{name}: {message}") from error


def refusal_by_the_hub(name: str) -> str | None:
    """Why the Hub would deny this model's weights, if it would. Downloads nothing.

    transformers falls back on its cache when it is denied, and then only reports the file that it
    lacks.
    """
    try:
        if not is_path(name):
            get_hf_file_metadata(hf_hub_url(name, "model.safetensors"), timeout=_SECONDS_TO_WAIT)
    except Exception as error:
        return _refusal(name, error)
    return None


def _refusal(name: str, error: BaseException | None) -> str | None:
    """Why the Hub denied access, if it did.

    transformers reports some denials as a failure to connect.
    """
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    accept = f"Accept its licence at https://huggingface.co/{name}"
    if status == 401 and get_token():
        return (
            "the Hub does not accept your token, which may have expired. Create a new one, and set"
            " HF_TOKEN to it."
        )
    if isinstance(error, GatedRepoError) and not get_token():
        return f"it is gated, and no token is set. {accept}, and set HF_TOKEN to your token."
    if isinstance(error, GatedRepoError):
        return (
            f"it is gated, and your token's account has no access. {accept}, and set HF_TOKEN to"
            " that account's token."
        )
    if status == 403:
        return (
            "access is denied (HTTP 403). Set HF_TOKEN to a token that may read gated repositories,"
            " and check that no proxy blocks the Hub and that the id is right."
        )
    return None


def _remedy(name: str, error: Exception) -> str:
    if is_out_of_memory(error):
        return "Free the device, choose a larger one, or use --circuit-dtype=bfloat16."
    if isinstance(error, ImportError):
        return "Install the package that it needs."
    if "No space left" in str(error):
        return "Free some disk space, or set HF_HOME to a larger disk."
    if Path(name, "adapter_config.json").expanduser().is_file():
        return (
            "Check that adapter_config.json names the model that it was trained on, or save it"
            " again."
        )
    trainer = TrainerFolder.at(Path(name).expanduser())
    if trainer and not trainer.has_a_final_model:
        return f"It is a Trainer's folder: name a checkpoint, such as {trainer.checkpoints[-1]}."
    if Path(name).expanduser().is_dir():
        return (
            "The folder should hold the whole output of save_pretrained, for model and tokenizer."
        )
    return "Check the spelling and the network; a private model needs HF_TOKEN."
