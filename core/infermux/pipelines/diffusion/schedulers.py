"""Chooses a sampler from a model's `scheduler_config.json`, and refuses what none implements."""

import math
from collections.abc import Mapping
from typing import Any

from infermux.contract.errors import ModelError, UnsupportedFeatureError, reraised_as
from infermux.pipelines.diffusion import samplers

_SAMPLERS: dict[str, tuple[str, type[samplers.Sampler]]] = {
    "ddim": ("DDIMScheduler", samplers.Ddim),
    "pndm": ("PNDMScheduler", samplers.Pndm),
    "euler": ("EulerDiscreteScheduler", samplers.Euler),
    "euler_ancestral": ("EulerAncestralDiscreteScheduler", samplers.EulerAncestral),
    "dpm_solver": ("DPMSolverMultistepScheduler", samplers.DpmSolver),
    "flow_euler": ("FlowMatchEulerDiscreteScheduler", samplers.FlowEuler),
}
_OFF = (None, False)
#: The values that are implemented, where diffusers has more.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "beta_schedule": ("linear", "scaled_linear"),
    "prediction_type": ("epsilon", "v_prediction"),
    "timestep_spacing": ("linspace", "leading", "trailing"),
    "final_sigmas_type": ("zero", "sigma_min"),
    "interpolation_type": ("linear",),
    "timestep_type": ("discrete",),
    **dict.fromkeys(
        ("trained_betas", "rescale_betas_zero_snr", "thresholding", "sigma_min", "sigma_max"), _OFF
    ),
    **dict.fromkeys(("use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas", "use_flow_sigmas"), _OFF),
    **dict.fromkeys(("use_dynamic_shifting", "invert_sigmas", "shift_terminal", "stochastic_sampling"), _OFF),
}
_IMPLEMENTED_BY_ONE: dict[str, dict[str, tuple[object, ...]]] = {
    "pndm": {"skip_prk_steps": (True,)},
    "flow_euler": {"use_karras_sigmas": _OFF},
    "dpm_solver": {
        "algorithm_type": ("dpmsolver++",),
        "solver_order": (2,),
        "solver_type": ("midpoint",),
        "lambda_min_clipped": (-math.inf,),
    },
}


def make_sampler(
    config: Mapping[str, Any], wanted: str | None, *, is_flow: bool, steps: int, skipped: int
) -> samplers.Sampler:
    """The scheduler named `wanted`, or else the model's own. SD3 `is_flow`."""
    choices = [name for name in _SAMPLERS if (name == "flow_euler") == is_flow]
    own = config.get("_class_name")
    name = wanted or next((name for name in choices if _SAMPLERS[name][0] == own), None)
    if name is None or name not in choices:
        raise UnsupportedFeatureError(
            f"The scheduler {wanted or own} is not available for this model. "
            f"Set scheduler to one of: {', '.join(choices)}."
        )
    for key, values in (_IMPLEMENTED | _IMPLEMENTED_BY_ONE.get(name, {})).items():
        if key in config and config[key] not in values:
            raise UnsupportedFeatureError(
                f"scheduler_config.json has {key} = {config[key]!r:.40}, which the scheduler {name} lacks. "
                f"Change it there to {values[-1]!r}."
            )
    with reraised_as(ModelError, "scheduler_config.json is malformed"):
        return _SAMPLERS[name][1](config, steps, skipped)
