"""The compiled kernel, which pyproject.toml cannot describe. Where it does not build, it is left out."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "spillcache._store.kernel._native",
    sources=["spillcache/_store/kernel/module.c"],
    depends=sorted(glob("spillcache/_store/kernel/*.h")),
    extra_compile_args=["-O3"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
