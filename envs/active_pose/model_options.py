"""The parts of active-pose's `env_config` that describe vision models."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from marl.envs.active_pose.skeleton import COCO17
from marl.schema.section import Section, Values, setting
from marl.schema.values import Amount, Count, Fraction, PositiveAmount

Size = tuple[Annotated[Count, Field(ge=16, le=4096)], Annotated[Count, Field(ge=16, le=4096)]]
Path = Annotated[str, BeforeValidator(lambda value: str(value) if hasattr(value, "__fspath__") else value)]
Source = Annotated[Any, BeforeValidator(lambda value: str(value) if value and not callable(value) else value)]
Names = Annotated[list[str], BeforeValidator(lambda value: COCO17 if value == "coco17" else value)]
Mean = tuple[float, float, float]
Spread = tuple[PositiveAmount, PositiveAmount, PositiveAmount]


class VisionModel(Section):
    """A user's vision model, and how to preprocess its images."""

    model: Source = setting(
        None, "`module:factory`, a TorchScript, `torch.export` or ONNX file, or `hf:OWNER/NAME`."
    )
    arguments: Values = setting({}, "The factory's keyword arguments.")
    weights: Path | None = setting(None, "The weights file for a factory.")
    channels: Literal["rgb", "bgr"] = setting("rgb", "The channel order of the float `[B, 3, H, W]` input.")
    join_calls: bool | None = setting(
        None, "Images in a batch are independent, so [calls can be batched](simulators.md#joined-calls)."
    )


class PoseModel(VisionModel):
    """`env_config.pose_model`: a 2D pose model, and the form of its input and output."""

    weights: Path | None = setting(None, "The weights file for a factory or the bundled CNN.")
    input_size: Size = setting((192, 256), "The width and height of the crop.")
    margin: PositiveAmount = setting(1.25, "The crop's size, relative to the person's box.")
    mean: Mean = setting(
        (0.485, 0.456, 0.406), "Subtracted from pixels scaled to [0, 1]. Default: ImageNet's, or 0 for YOLO."
    )
    std: Spread = setting(
        (0.229, 0.224, 0.225), "Divides pixels, after `mean`. Default: ImageNet's, or 1 for YOLO."
    )
    inputs: dict[str, int | float] = setting(
        {}, "Extra named inputs, each a constant number. The Hub's ViTPose gets `dataset_index: 0`."
    )
    joints: Names = setting(
        "coco17", "The names of its joints, in order, or `coco17`.", validate_default=True
    )
    output: str | int | None = setting(None, "Which output to use. Default: the first that fits.")
    coordinates: Literal["pixels", "fractions"] = setting(
        "pixels", "Whether its keypoints are in `pixels` or `fractions` of the crop."
    )
    cells: Literal["centred", "udp", "msra"] | None = setting(
        None,
        "[The heatmap convention](#heatmaps). Default: `udp` for the Hub's ViTPose, else `centred`.",
    )

    @model_validator(mode="after")
    def _describes_a_model(self) -> Self:
        if not self.model and (extra := sorted(self.model_fields_set - {"model", "weights"})):
            raise ValueError(f"`{extra[0]}` describes a model of your own, so name that in `model`")
        return self


class Detector(VisionModel):
    """`env_config.detector`: a person detector, and the form of its input."""

    input_size: Size | None = setting(
        None, "The width and height that frames are scaled to. Default: the repo's own, or the frame's."
    )
    mean: Mean = setting((0, 0, 0), "Subtracted from pixels scaled to [0, 1].")
    std: Spread = setting((1, 1, 1), "Divides pixels, after `mean`.")
    label: Count | None = setting(None, "The class id for people. Default: the repo's `person`, or 0.")
    threshold: Fraction = setting(0.5, "The minimum detection score.")

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: object) -> object:
        return {"model": value} if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.model:
            raise ValueError("name the detector in `model`, such as hf:facebook/detr-resnet-50")
        return self


class BoxNoise(Section):
    """`env_config.box_noise`: simulated detector errors, added to the true boxes."""

    edges: Amount = setting(
        0.05, "The standard deviation of each edge, relative to the box's width or height.", le=0.5
    )
    missed: Fraction = setting(0.03, "The chance that a person is missed in a view.", lt=1)
    smallest: Amount = setting(0.1, "Boxes below this fraction of the frame's height are missed.", lt=1)
