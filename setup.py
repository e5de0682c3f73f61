"""The compiled kernel, which pyproject.toml cannot describe. Where it does not build, it is left out."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "spillcache._base.kernel._native",
    sources=["spillcache/_base/kernel/module.c"],
    depends=sorted(glob("spillcache/_base/kernel/*.h")),
    extra_compile_args=["-O3"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
