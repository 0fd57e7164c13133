"""The way in which a webdataset stream would repeat samples."""

import sys
from typing import Any

from dataloader.inspection.reach import Reach


def lacks_split_by_node(reach: Reach) -> bool:
    """Whether there are pipelines, and none of their stages looks at the rank."""
    wds: Any = sys.modules.get("webdataset")
    pipelines = [one.value for one in reach.of_type(wds.DataPipeline)] if wds else []
    return bool(pipelines) and not any(_splits_by_node(wds, pipeline) for pipeline in pipelines)


def _splits_by_node(wds: Any, pipeline: Any) -> bool:
    stages = pipeline.pipeline
    if isinstance(pipeline, wds.WebDataset) and not stages[1].__module__.startswith("webdataset"):
        return True  # that is the user's own `nodesplitter`
    known = wds.split_by_node, wds.single_node_only  # the second raises on several ranks
    return any(stage in known or isinstance(stage, wds.ResampledShards) for stage in stages)
