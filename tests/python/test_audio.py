"""decode_audio against soundfile, and under a real speech model."""

import ctypes
import hashlib
import io
import struct

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import sql_loader

KINDS = [("WAV", it) for it in ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW"]]
KINDS += [("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("OGG", "VORBIS"), ("MP3", "MPEG_LAYER_III")]


def tones(rate, seconds=1.3, channels=1):
    time = np.arange(round(rate * seconds))[:, None] / rate
    pitch = 440 * np.arange(1, channels + 1)
    return 0.4 * np.sin(2 * np.pi * pitch * time) + 0.2 * np.sin(2 * np.pi * 3100 * time)


def saved(samples, rate, format="WAV", subtype="FLOAT"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def batch_of(column, *files, **settings):
    [batch] = sql_loader.Loader(
        f"SELECT {column} AS x FROM t", tables={"t": pa.table({"b": files})}, **settings
    )
    return batch


@pytest.mark.parametrize(("format", "subtype"), KINDS)
def test_samples_are_soundfiles(format, subtype):
    file = saved(tones(22050, channels=2), 22050, format, subtype)
    expected, _ = soundfile.read(io.BytesIO(file), dtype="float32")
    most = 1e-5 if format in ("OGG", "MP3") else 0
    [both] = batch_of("decode_audio(b, rate => 22050, channels => 2)", file)["x"]
    assert both.shape == expected.T.shape and np.abs(both - expected.T).max() <= most
    [mixed] = batch_of("decode_audio(b, rate => 22050)", file)["x"]
    assert np.abs(mixed - expected.mean(1)).max() <= most

    info = {name: list(it)[0] for name, it in batch_of("audio_info(b)", file).items()}
    assert info == {
        "x__seconds": len(expected) / 22050,
        "x__samples": len(expected),
        "x__rate": 22050,
        "x__channels": 2,
        "x__format": format.lower(),
        "x__ok": True,
    }


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 44101, 48000])
def test_resampling_keeps_tones_in_place_and_drops_what_would_alias(rate):
    high = (
        0.3
        * np.sin(2 * np.pi * 9000 * np.arange(round(rate * 1.3))[:, None] / rate)
        * (rate > 18000)
    )
    file = saved(tones(rate) + high, rate)
    [found], expected = batch_of("decode_audio(b)", file)["x"], tones(16000)[:, 0]
    assert abs(len(found) - len(expected)) <= 1
    assert np.abs(found[500:20000] - expected[500:20000]).max() < 1e-3
    [start] = batch_of("decode_audio(b, seconds => 0.5)", file)["x"]
    assert start.shape == (8000,) and np.abs(start - found[:8000]).max() < 1e-4


def test_clips_of_other_lengths_are_padded_and_one_channel_fills_two():
    files = [saved(tones(16000, seconds), 16000) for seconds in (0.01, 0.02, 0)]
    batch = batch_of("decode_audio(b)", *files, None, nulls="mask")
    assert batch["x__lengths"].tolist() == [160, 320, 0, 0] and batch["x"].shape == (4, 320)
    [[left, right]] = batch_of("decode_audio(b, channels => 2)", files[0])["x"]
    assert (left == right).all() and (left == batch["x"][0, :160]).all()


@pytest.mark.parametrize("channels", [1, 2])
def test_threads_that_share_a_batch_change_no_sample_and_no_error(channels):
    rates = [8000, 16000, 22050]
    files = [saved(tones(rates[n % 3], n / 100, 1 + n % 2), rates[n % 3]) for n in range(1, 13)]
    call = f"decode_audio(b, channels => {channels}, seconds => 0.1)"
    together = batch_of(call, *files, threads=4)["x"]
    for file, padded in zip(files, together, strict=True):
        [alone] = batch_of(call, file, threads=1)["x"]
        assert np.array_equal(padded[..., : alone.shape[-1]], alone)
        assert not padded[..., alone.shape[-1] :].any()
    files[4], files[5], files[9] = files[4][:-40], b"no audio", b"nor this"
    with pytest.raises(sql_loader.DataError, match=hashlib.md5(files[4]).hexdigest()):
        batch_of(call, *files, threads=4)


@pytest.mark.parametrize(("format", "subtype"), [KINDS[1], *KINDS[-3:]])
def test_a_clip_that_is_damaged_is_an_error(format, subtype):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 200_000)
    whole = saved(noise, 16000, format, subtype)
    for file in [
        whole[: len(whole) // 2],
        whole[: len(whole) // 2] + whole[-len(whole) // 4 :],
        whole[:20],
    ]:
        with pytest.raises(sql_loader.DataError, match="audio_info"):
            batch_of("decode_audio(b)", file)
        assert batch_of("audio_info(b).ok", file, whole)["x"].tolist() == [False, True]


def test_what_is_refused():
    wav = saved(tones(16000, channels=3), 16000, subtype="PCM_16")
    with pytest.raises(sql_loader.DataError, match="has 3 channels"):
        batch_of("decode_audio(b, channels => 2)", wav)
    with pytest.raises(sql_loader.DataError, match="not WAV, FLAC"):
        batch_of("decode_audio(b)", saved(tones(16000), 16000, "OGG", "OPUS"))

    def claiming(size):
        return (
            wav[:4]
            + struct.pack("<I", min(size + 36, 2**32 - 1))
            + wav[8:40]
            + struct.pack("<I", size)
            + wav[44:]
        )

    with pytest.raises(sql_loader.MemoryLimitError, match="decoding 3125 s"):
        batch_of("decode_audio(b)", claiming(300_000_000), memory="128MiB")
    # These are what programs write to a pipe.
    for size in (0x7FFFF000, 0xFFFFFFFF):
        assert (
            batch_of("decode_audio(b)", claiming(size))["x"]
            == batch_of("decode_audio(b)", wav)["x"]
        ).all()


def spoken(text):
    """By espeak-ng's library, and its rate."""
    import espeakng_loader

    espeak, parts = ctypes.CDLL(espeakng_loader.get_library_path()), []
    synchronous, utf8 = 2, 1
    rate = espeak.espeak_Initialize(synchronous, 0, espeakng_loader.get_data_path().encode(), 0)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    def take(samples, count, events):
        parts.append(ctypes.string_at(samples, 2 * count) if count else b"")
        return 0

    espeak.espeak_SetSynthCallback(take)
    espeak.espeak_SetVoiceByName(b"en-us")
    espeak.espeak_SetParameter(1, 140, 0)
    espeak.espeak_Synth(text.encode(), ctypes.c_size_t(len(text) + 1), 0, 1, 0, utf8, None, None)
    return np.frombuffer(b"".join(parts), "int16"), rate


def test_whisper_transcribes_what_espeak_says(pretrained):
    import transformers

    model, text = "openai/whisper-tiny", "thank you very much for your help"
    pretrained(model, "model.safetensors")
    samples, rate = spoken(text)
    samples = np.pad(samples, 8000)
    assert rate != 16000
    clips = batch_of("decode_audio(b)", saved(samples, rate, "FLAC", "PCM_16"))["x"]
    processor = transformers.WhisperProcessor.from_pretrained(model)
    features = processor(list(clips), sampling_rate=16000, return_tensors="pt").input_features
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained(model).generate(
        features, language="en"
    )
    assert processor.batch_decode(tokens, skip_special_tokens=True)[0].strip(" .").lower() == text
