"""Take commands as far into their engines' start-up as a machine with no GPU can: python start.py < COMMANDS.json

It runs in the engines' own environment, and prints the settings that each command resolved to, or its error.
"""

import argparse
import importlib.abc
import importlib.util
import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from unittest import mock

os.environ.update(
    HF_HUB_OFFLINE="1",
    DO_NOT_TRACK="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_LOGGING_LEVEL="ERROR",
)


def build_lmcache_connector(config):
    """The scheduler's side, which is what crashes under vLLM 0.35.0. Only the link to LMCache's server is replaced."""
    from lmcache.integration.vllm import lmcache_mp_connector
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
    from vllm.v1.kv_cache_interface import KVCacheConfig

    cache = KVCacheConfig(num_blocks=100, kv_cache_tensors=[], kv_cache_groups=[])
    with mock.patch.object(lmcache_mp_connector, "LMCacheMPSchedulerAdapter", autospec=True) as adapter:
        adapter.return_value.lmcache_tokens_per_chunk = 256
        KVConnectorFactory.create_connector(config, KVConnectorRole.SCHEDULER, cache)


def vllm(words):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # The CPU platform would overwrite the settings under test.
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    given = parser.parse_args(words)
    serve.validate(given)
    given.model, given.skip_tokenizer_init = given.model_tag, True
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config(
        UsageContext.OPENAI_API_SERVER, given.headless
    )
    if "LMCacheMPConnector" in " ".join(words):
        build_lmcache_connector(config)
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    return {
        "step_tokens": config.scheduler_config.max_num_batched_tokens,
        "sequences": config.scheduler_config.max_num_seqs,
        "gpus": parallel.tensor_parallel_size * parallel.data_parallel_size,
        "drafts": config.speculative_config.num_speculative_tokens if config.speculative_config else 0,
        "connector": transfer and KVConnectorFactory.get_connector_class(transfer).__module__,
    }


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For the GPU packages that SGLang imports whatever the device."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("sgl_kernel", "torchvision"):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__version__="3.6.0", __name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def sglang(words):
    """As on an H100, of which SGLang asks the memory and the generation."""
    for taken_for_real in ("torch._dynamo", "transformers"):
        importlib.import_module(taken_for_real)
    sys.meta_path.append(StandIns())
    from sglang.srt.server_args import prepare_server_args

    given = prepare_server_args([*words, "--device", "cuda", "--skip-tokenizer-init"])
    with (
        mock.patch("sglang.srt.utils.device.get_nvgpu_memory_capacity", return_value=80 * 1024),
        mock.patch("sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", return_value=80 * 1024),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        given.resolve_once()
        given.check_server_args()
    found = given.resolved_dict()
    return {
        "step_tokens": found["chunked_prefill_size"],
        "memory_share": found["mem_fraction_static"],
        "gpus": found["tp_size"],
        "drafts": (found["speculative_num_draft_tokens"] or 1) - 1,
    }


def lmcache(words):
    from lmcache.cli.commands.server import ServerCommand
    from lmcache.v1.distributed.config import parse_args_to_config

    parser = argparse.ArgumentParser()
    ServerCommand().add_arguments(parser)
    config = parse_args_to_config(parser.parse_args(words[1:]))
    return {"files_gib": [adapter.max_capacity_gb for adapter in config.l2_adapter_config.adapters]}


def router(package, words):
    launcher = importlib.import_module(f"{package}.launch_router")
    given = launcher.parse_router_args(words)
    given._validate_router_args()
    importlib.import_module(f"{package}.router").Router.from_args(given)
    return {
        "workers": sum(len(urls or ()) for urls in (given.worker_urls, given.prefill_urls, given.decode_urls))
    }


def start(words):
    program, rest = (words[2], words[3:]) if words[0] == "python" else (words[0], words[1:])
    if program.endswith("launch_router"):
        return router(program.partition(".")[0], rest)
    return {"vllm": vllm, "sglang.launch_server": sglang, "lmcache": lmcache}[program](rest)


if __name__ == "__main__":
    answers = []
    for environment, words in json.load(sys.stdin):
        try:
            with mock.patch.dict(os.environ, environment), redirect_stdout(sys.stderr):
                answers.append(start(words))
        except (Exception, SystemExit):
            answers.append({"error": traceback.format_exc(-3)})
    print(json.dumps(answers))
