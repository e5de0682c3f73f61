"""The compiled kernel, which pyproject.toml cannot describe. Where it does not build, it is left out."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "spillcache._base.kernel._native",
    sources=["spillcache/_base/kernel/module.c"],
    depends=sorted(glob("spillcache/_base/kernel/*.h")),
    extra_compile_args=["-O3", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)
if sysconfig.get_config_var("Py_GIL_DISABLED"):  # the kernel uses the stable ABI, which needs the GIL
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
