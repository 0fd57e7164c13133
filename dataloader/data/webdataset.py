"""The way in which a webdataset stream would repeat samples."""

import sys
from typing import Any

from dataloader.inspection.reach import Reach


def lacks_split_by_node(reach: Reach) -> bool:
    """Whether there is a pipeline over a list of shards in which no stage looks at the rank.

    A `WebDataset` sees to that itself: on several ranks it raises unless it has a `nodesplitter`.
    """
    wds: Any = sys.modules.get("webdataset")
    pipelines = [one.value for one in reach.of_type(wds.DataPipeline)] if wds else []
    if not pipelines or any(isinstance(pipeline, wds.WebDataset) for pipeline in pipelines):
        return False
    return not any(
        stage is wds.split_by_node
        or stage is wds.single_node_only
        or isinstance(stage, wds.ResampledShards)
        for pipeline in pipelines
        for stage in pipeline.pipeline
    )
