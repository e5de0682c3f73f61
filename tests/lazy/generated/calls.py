"""One line for each way to call a streamed function. NumPy runs the very same lines.

An operand's name is its kind, an optional number, and a letter for each of its axes: `f2_nk` is a second
array of floats with `n` rows of `k`, and `operands.KINDS` lists the kinds. `axis` is an axis of the first,
`axes` may also be several or `None`, and `keep` is a boolean. `lazy(a)` is `a.lazy`, or an ndarray itself.
A line that is marked `loads` holds one of its operands whole.
"""

REDUCTIONS = """
np.sum(f_nkm, axes, keepdims=keep)
np.sum(f_nk, axes, where=b_nk)
np.mean(f_nkm, axes)
np.mean(f_nk, axis, where=b_k)
np.std(f_nk, axes, ddof=1)
np.var(f_nkm, axes, keepdims=keep)
np.min(g_nk, axes)
np.max(f_nkm, axes, initial=1)
np.amin(i_nk, axis)
np.amax(f_n)
np.any(b_nkm, axes)
np.all(b_nk, axes, keepdims=keep)
np.argmin(g_nk, axis)
np.argmax(i_nkm, axis, keepdims=keep)
np.argmax(u_nk)
np.ptp(f_nk, axes)
np.prod(s_nk, axes)
np.count_nonzero(i_nkm, axes)
np.nansum(g_nk, axes)
np.nanprod(s_nkm, axes)
np.nanmean(g_nkm, axes)
np.nanstd(g_nk, axes)
np.nanvar(g_nk, axes, ddof=2)
np.nanmin(g_nk, axes)
np.nanmax(g_nkm, axes, keepdims=keep)
np.nanargmin(g_nk, axis)
np.nanargmax(g_nk)
np.average(f_nk, axes, w_nk, keep)
np.average(f_nk, 0, w_n)
np.linalg.norm(f_nk, axis=axis)
np.linalg.norm(f_nkm, 1, (1, 2))
np.linalg.vector_norm(c_nk, axis=axes)
np.add.reduce(f_nk, axes)
np.add.reduce(i_nk, axis)
np.maximum.reduce(g_nkm, axes)
np.logical_xor.reduce(b_nk, axis)
np.subtract.reduce(i_nk, axis)
np.add.reduceat(f_nk, [0, 1, 1], axis)
np.maximum.reduceat(f_nk, [1, 0], axis)
np.median(f_nk, axes)
np.nanmedian(g_nkm, axes, keepdims=keep)
np.quantile(u_nk, [0.1, 0.5], axes, method="higher")
np.quantile(f_nk, [], axes, keepdims=keep)
np.nanquantile(g_nk, 0.3, axis)
np.percentile(f_n, [[5], [95]])
np.nanpercentile(g_nk, 75, axes)
"""
PRODUCTS = """
np.dot(f_nk, f2_km)  # loads
np.dot(f_kn, f2_nm)  # loads
np.dot(f_mn, f2_nk)  # loads
np.dot(f_n, f2_n)
np.dot(f_nkm, f2_m)  # loads
np.inner(f_nk, f2_mk)  # loads
np.vdot(c_nk, c2_nk)
np.vecdot(f_nk, f2_nk)
np.matmul(f_kn, f2_nk)  # loads
np.matmul(f_nkm, f2_nmk)
f_nk @ f2_km  # loads
f_km @ f2_nm.T  # loads
f_nk.T @ f2_nm  # loads
f_n @ f2_nk  # loads
np.cov(f_kn, bias=keep)
np.cov(f_nk, f2_nm, rowvar=False)
np.corrcoef(u_kn)
np.corrcoef(u_n, u2_n)
"""
COUNTS = """
np.bincount(i_n, minlength=3)
np.bincount(i_n, w_n)
np.histogram(f_nk, 7)
np.histogram(f_nk, [-1, 0, 0.5, 2], weights=i_nk)
np.histogram_bin_edges(f_nkm, 5)
np.unique(g_nk, return_counts=keep)
np.unique(c_nk, return_inverse=True, return_counts=keep)
np.unique(z_nk, return_inverse=True, return_counts=keep)
np.nonzero(b_nkm)
np.flatnonzero(i_nk)
np.argwhere(f_nk > 1)
np.where(b_nk)
np.array_equal(g_nk, g_nk + 0, keep)
np.array_equal(i_nk, i2_nk)
np.allclose(f_nk, f2_nk, atol=9)
"""
ALONG = """
np.sort(g_nk, axis)
np.sort(f_nk, None)
np.argsort(i_nkm, axis, kind="stable")
np.partition(f_nk, 1, axis).take(1, axis)
np.argpartition(u_nk, 1, axis).take(1, axis)
np.cumsum(f_nk, axis)
np.cumprod(s_nk)
np.nancumsum(g_nkm, axis)
np.nancumprod(s_nk, axis)
np.maximum.accumulate(f_nk, axis)
np.diff(f_nk, axis=axis, prepend=f2_nk)
np.gradient(f_nk, axis=axis)
np.trapezoid(f_nk, w_nk, axis=axis)
np.unwrap(f_nk, axis=axis, period=1.1)
np.roll(f_nkm, 2, axis)
np.repeat(f_nk, 2, axis)
np.delete(f_nk, [0, -1], axis)
np.packbits(b_nk, axis)
np.unpackbits(i_nk.astype("u1"), axis)
np.fft.fft(c_nk, axis=axis)
np.fft.ifft(c_nk, axis=axis)
np.fft.rfft(i_nk, axis=axis)
np.fft.irfft(c_nk, axis=axis)
"""
ARRANGEMENTS = """
np.take(f_nkm, [[1, -1], [0, 0]], axis)
np.take(f_nk, i_m)
np.compress(b_n, f_nk, 0)
np.take_along_axis(f_nk, i_nk % 2, axis)
np.flip(f_nkm, axes)
np.flipud(f_nk)
np.fliplr(f_nk)
np.ravel(f_nkm, "F")
np.concatenate([f_nk, i_nk], axis)
np.concatenate([f_nk, f2_m], None)
np.stack([f_nk, f2_nk], axis)
np.vstack([f_nk, f2_k])
np.hstack([f_nk, f2_nm])
np.dstack([f_nk, f2_nk])
np.column_stack([f_n, f2_nk])
"""
ELEMENTS = """
np.where(b_nk, f_nk, f2_k)
np.clip(f_nk, 0, w_nk)
np.round(f_nk / 3, 1)
np.around(f_nk / 3, 1)
np.nan_to_num(g_nk, nan=5)
np.isclose(f_nk, f2_nk, atol=1)
np.isposinf(1 / f_nk)
np.isneginf(-1 / f_nk)
np.astype(f_nk, np.int8)
np.isin(i_nk, i2_m, invert=keep)
np.digitize(f_nk, [0, 1])
np.searchsorted([-1, 0, 1], f_nk)
np.interp(f_nk, [0, 1], [5, 7])
divmod(i_nk, i2_k + 1)
"""
STEPS = """
f_nk[b_nk]
f_nk[b_n]
f_nk[np.arange(len(f_nk)), i_n % 2]
f_nkm[::-3, 1:, [1, 0]]
1.75 in f_nk
u_nk.T.ravel().argmax()
u_nkm.T.ravel()[::-7]
(u_nk.ravel("F") - u2_nk.T.ravel()).max()
f_nkm.reshape(f_nkm.shape[1], -1).sum(1)
f_nkm.reshape(-1, f_nkm.shape[1], order="F").max(0)
lazy(f_nkm).max(1).T.sum(axis=0)
(f_nk - lazy(f_nk).min(1, keepdims=True) * f2_nk).sum(axes)
"""

CALLS = [
    line for lines in (REDUCTIONS, PRODUCTS, COUNTS, ALONG, ARRANGEMENTS, ELEMENTS, STEPS)
    for line in lines.strip().splitlines()
]  # fmt: skip
