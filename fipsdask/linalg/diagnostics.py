"""How well chains agree and mix, for many numbers at once. The definitions are those of Vehtari et al. (2021)."""

import numpy as np
from scipy import fft, special

from fipsdask.linalg.arrays import Floats


def r_hat_and_effective_size(draws: Floats) -> Floats:
    """Return a row of the rank-normalized R-hat and one of the bulk effective size, from chain x draw x number."""
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]])
    by_number = np.ascontiguousarray(np.moveaxis(halves, 2, 0))
    folded = np.abs(by_number - np.median(by_number, axis=(1, 2), keepdims=True))
    bulk, tails = _normal_scores(by_number), _normal_scores(folded)
    with np.errstate(all="ignore"):
        found = np.array([np.maximum(_r_hat(bulk), _r_hat(tails)), _effective_size(bulk)])
    is_sound = np.isfinite(by_number).all(axis=(1, 2))
    return np.where(is_sound, found, np.nan)


def _normal_scores(draws: Floats) -> Floats:
    """Replace each number's draws by the normal quantiles of their ranks. Equal draws share their mean rank."""
    pooled = draws.reshape(len(draws), -1)
    count, order = pooled.shape[1], pooled.argsort(axis=1)
    ordered, places = np.take_along_axis(pooled, order, 1), np.arange(count)
    is_first = np.diff(ordered, axis=1, prepend=-np.inf) != 0
    is_last = np.roll(is_first, -1, axis=1)
    firsts = np.maximum.accumulate(is_first * places, axis=1)
    backwards = np.where(is_last, places, count - 1)[:, ::-1]
    lasts = np.minimum.accumulate(backwards, axis=1)[:, ::-1]
    ranks = 1 + np.arange(2 * count) / 2
    quantiles, scores = special.ndtri((ranks - 3 / 8) / (count + 1 / 4)), np.empty(pooled.shape)
    np.put_along_axis(scores, order, quantiles[firsts + lasts], 1)
    return scores.reshape(draws.shape)


def _variances(scores: Floats) -> tuple[Floats, Floats]:
    """Return the variance within chains, and the estimate of the whole variance."""
    length, means = scores.shape[2], scores.mean(axis=2)
    within = scores.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (length - 1) / length + means.var(axis=1, ddof=1)


def _r_hat(scores: Floats) -> Floats:
    within, whole = _variances(scores)
    return np.sqrt(whole / within)


def _effective_size(scores: Floats) -> Floats:
    """Sum the autocorrelations in pairs, for as long as those are positive and fall, as Geyer does."""
    (count, chains, length), (within, whole) = scores.shape, _variances(scores)
    padded = fft.next_fast_len(2 * length, real=True)
    waves = fft.rfft(scores - scores.mean(axis=2, keepdims=True), padded)
    power = (waves.real**2 + waves.imag**2).mean(axis=1)
    covariances = fft.irfft(power, padded)[:, : 2 * max((length - 1) // 2, 1)] / length
    correlations = 1 - (within[:, None] - covariances) / whole[:, None]
    correlations[:, 0] = 1
    even, pairs = correlations[:, ::2], correlations[:, ::2] + correlations[:, 1::2]
    pairs[:, -1] = 0
    falling, ends = np.minimum.accumulate(pairs, axis=1), np.argmax(pairs <= 0, axis=1)
    last = even[np.arange(count), ends]
    lags = 2 * falling.clip(0).sum(axis=1) - 1 + last.clip(0)
    return np.asarray(chains * length / np.maximum(lags, 1 / np.log10(chains * length)))
