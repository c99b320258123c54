import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "inductor_dedup/__init__.py").read_text())[1]
HOSTS = ("vllm.general_plugins", "sglang.srt.plugins", "sglang.multimodal_gen.plugins")

setup(
    name="inductor-dedup",
    version=VERSION,
    description="Pay for each distinct user-defined Triton kernel once under torch.compile",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["inductor_dedup*"]),
    package_data={"inductor_dedup": ["py.typed", "cli/startup/sitecustomize.py"]},
    entry_points={
        "console_scripts": ["inductor-dedup = inductor_dedup.cli:main"],
        **{group: ["inductor_dedup = inductor_dedup.integrations:register"] for group in HOSTS},
    },
    python_requires=">=3.10",
    install_requires=["torch>=2.9", "tqdm"],  # torch's GPU builds pin the Triton they need
    extras_require={
        "testing": ["numpy", "ml_dtypes"],
        "benchmarks": [
            "numpy",
            "ml_dtypes",
            "einops",
            "packaging",
            "matplotlib",
            "liger-kernel==0.8.7",
            "fla-core==0.6.2",
        ],
        "test": [
            "ml_dtypes",
            "pytest",
            "pytest-xdist",
            "expecttest",
            "setuptools",
            "tlparse",
            "redis",
        ],
        # vLLM and SGLang pin their own transformers.
        "test-models": ["transformers==5.17.*", "timm", "accelerate", "peft"],
        "lint": ["ruff", "mypy", "import-linter"],
    },
)
