"""Files as people have them give their samples, and any other a refusal that names its fault."""

import asyncio
import io
import random
import signal
import struct
import tempfile
import wave
from contextlib import asynccontextmanager

import av
import msgspec
import numpy as np
import psutil
import pytest

from stanchion_gateway.audio import recording
from stanchion_gateway.audio.recording import Decoders
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import RequestError
from tests.gateway.fake_whisper import counting, served_whisper
from tests.harness.servers import eventually
from tests.speech import KINDS, RATE, SENTENCES, as_floats, audio_file, speak

SPEECH = speak(SENTENCES[1])
LONG = counting(300)
TRAITS = served_whisper().card.speech


@pytest.fixture(scope="module")
def decoders():
    return Decoders(GatewaySettings(queue_timeout=0.1))


@asynccontextmanager
async def opened(decoders, data, traits=TRAITS):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        async with decoders.open(file, traits) as sound:
            yield sound


async def read(decoders, data):
    async with opened(decoders, data) as sound:
        assert sound.survey.warnings == []
        return np.frombuffer(await sound.read(0, 10**9), "<i2")


def fork_server(decoders):
    return psutil.Process(decoders._server.process.pid)


def assert_is_the_speech(samples):
    """A codec may delay it a little, and keeps its loudness better than its waves."""
    assert len(samples) == pytest.approx(len(SPEECH), abs=0.15 * RATE)

    def loudness(sound):
        return np.abs(sound[: 3 * RATE] / 1.0).reshape(-1, 160).mean(1)

    delayed = (loudness(samples[lag:]) for lag in range(0, 2000, 32))
    assert max(np.corrcoef(ours, loudness(SPEECH))[0, 1] for ours in delayed) > 0.97


def wav(samples, num_channels=1):
    written = io.BytesIO()
    with wave.open(written, "wb") as file:
        file.setparams((num_channels, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.repeat(num_channels).tobytes())
    return written.getvalue()


def as_a_browser_records():
    """It cannot go back to write the sizes of its clusters, or its duration."""
    data = audio_file(SPEECH, "webm", 48_000, options={"live": "1", "cluster_time_limit": "1000"})
    head, *clusters = data.split(cluster_id := b"\x1f\x43\xb6\x75")
    contents = [cluster[9 - cluster[0].bit_length() :] for cluster in clusters]
    return (cluster_id + b"\x01" + b"\xff" * 7).join([head, *contents])


def with_index_first(tmp_path):
    path, data = tmp_path / "a.m4a", audio_file(SPEECH, "m4a")
    options = {"movflags": "faststart"}
    with av.open(path, "w", options=options) as out, av.open(io.BytesIO(data)) as source:
        stream = out.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            out.mux(packet)
    return path.read_bytes()


def video(has_sound):
    written = io.BytesIO()
    with av.open(written, "w", "mp4") as file:
        pictures = file.add_stream("mpeg4", 1, width=32, height=32)
        sound = file.add_stream("aac", RATE, layout="mono") if has_sound else None
        for frame in [*(av.VideoFrame(32, 32) for _ in range(10)), None]:
            file.mux(pictures.encode(frame))
        if sound:
            frame = av.AudioFrame.from_ndarray(SPEECH[None], "s16", "mono")
            frame.sample_rate = RATE
            file.mux([*sound.encode(frame), *sound.encode(None)])
    return written.getvalue()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rate", "layout"), [(8_000, "mono"), (48_000, "stereo")])
async def test_every_container_is_read_at_any_rate(decoders, kind, rate, layout):
    data = audio_file(SPEECH, kind, rate, layout)
    assert_is_the_speech(samples := await read(decoders, data))
    assert np.array_equal(await read(decoders, data + b"TAG".ljust(128)), samples)


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_f32le", "pcm_mulaw", "adpcm_ms"])
async def test_a_wav_may_have_any_encoding(decoders, codec):
    assert_is_the_speech(await read(decoders, audio_file(SPEECH, "wav", 22_050, codec=codec)))


@pytest.mark.parametrize("num_channels", [1, 2, 3, 6, 9, 32])
async def test_channels_are_mixed_at_their_own_loudness(decoders, num_channels):
    samples = await read(decoders, wav(SPEECH, num_channels))
    assert np.abs(samples - SPEECH).max() <= (0 if num_channels == 1 else num_channels)


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0xFFFF_FFFF])
async def test_a_wav_from_a_pipe_has_no_length(decoders, size):
    data = bytearray(wav(SPEECH))
    data[4:8] = data[40:44] = struct.pack("<I", size)
    assert np.array_equal(await read(decoders, data), SPEECH)


@pytest.mark.parametrize(("num_channels", "channel"), [(2, 1), (3, 2), (6, 3), (8, 3), (9, 8)])
async def test_a_speaker_on_any_one_channel_is_heard(decoders, num_channels, channel):
    samples = np.zeros((len(SPEECH), num_channels), np.int16)
    samples[:, channel] = SPEECH
    data = wav(SPEECH, num_channels)[:44] + samples.tobytes()
    assert np.abs(await read(decoders, data) - SPEECH / num_channels).max() <= 2


async def test_a_wav_that_is_longer_than_its_header_says_is_read_whole(decoders):
    stale = wav(SPEECH[:RATE]) + SPEECH[RATE:].tobytes()
    assert np.array_equal(await read(decoders, stale), SPEECH)
    with pytest.raises(RequestError, match="several wav files"):
        await read(decoders, wav(SPEECH) * 2)


@pytest.mark.parametrize("name", [b"cue ", b"_PMX", b"ID3\x04"])
async def test_what_follows_a_wavs_samples_is_not_heard(decoders, name):
    data = wav(SPEECH) + name + struct.pack("<I", 2000) + bytes(2000)
    assert np.array_equal(await read(decoders, data), SPEECH)


async def test_tracks_that_are_not_heard_are_reported(decoders):
    with av.open(written := io.BytesIO(), "w", "mp4") as file:
        for track in [file.add_stream("aac", RATE, layout="mono") for _ in range(2)]:
            frame = av.AudioFrame.from_ndarray(SPEECH[None], "s16", "mono")
            frame.sample_rate = RATE
            file.mux([*track.encode(frame), *track.encode(None)])
    async with opened(decoders, written.getvalue()) as sound:
        [warning] = sound.survey.warnings
    assert "Only audio track 1 of 2" in warning


async def test_recordings_with_other_layouts(decoders, tmp_path):
    last_index, first_index = audio_file(SPEECH, "m4a"), with_index_first(tmp_path)
    assert last_index.index(b"mdat") < last_index.index(b"moov")
    assert first_index.index(b"moov") < first_index.index(b"mdat")
    fragments = {"movflags": "empty_moov", "frag_duration": "500000"}
    fragmented = audio_file(SPEECH, "m4a", options=fragments)
    for data in first_index, fragmented, as_a_browser_records(), video(has_sound=True):
        assert_is_the_speech(await read(decoders, data))
    for data in first_index, fragmented, as_a_browser_records():
        with pytest.raises(RequestError, match="damaged or incomplete"):
            await read(decoders, data[: len(data) * 2 // 3])


async def test_joined_files_may_change_their_rate(decoders):
    data = audio_file(SPEECH, "mp3") + audio_file(SPEECH, "mp3", 44_100, "stereo")
    assert len(await read(decoders, data)) == pytest.approx(2 * len(SPEECH), abs=0.2 * RATE)


async def test_scattered_frames_that_cannot_be_decoded_are_reported(decoders):
    data = bytearray(audio_file(np.tile(SPEECH, 3), "m4a"))
    with av.open(io.BytesIO(data)) as file:
        for packet in [*file.demux()][5:105:10]:
            data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    async with opened(decoders, data) as sound:
        [warning] = sound.survey.warnings
    assert "seconds of the file could not be decoded" in warning


@pytest.mark.parametrize("kind", KINDS)
async def test_a_file_that_breaks_off_is_refused(decoders, kind):
    data = audio_file(np.tile(SPEECH, 3), kind)
    with pytest.raises(RequestError, match="damaged or incomplete"):
        await read(decoders, data[: len(data) * 2 // 3])


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"wav"}))
async def test_a_file_with_a_hole_is_refused(decoders, kind):
    data = bytearray(audio_file(np.tile(SPEECH, 3), kind))
    size = len(data) // 5
    data[2 * size : 3 * size] = bytes(size)
    with pytest.raises(RequestError, match="damaged or incomplete"):
        await read(decoders, data)


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100])
async def test_an_mp3_that_states_no_length_warns_if_it_ends_within_a_frame(decoders, rate):
    data = audio_file(SPEECH, "mp3", rate, options={"write_xing": "0"})
    for given, num_warnings in (data, 0), (data[:-10], 1):
        async with opened(decoders, given) as sound:
            assert len(sound.survey.warnings) == num_warnings


async def test_what_is_no_audio_is_refused_by_its_fault(decoders, tmp_path):
    (other := tmp_path / "other.wav").write_bytes(wav(SPEECH))
    with av.open(aiff := io.BytesIO(), "w", "aiff") as file:
        file.add_stream("pcm_s16be", RATE)
        file.start_encoding()
    for data, complaint in [
        (b"", "is empty"),
        (wav(SPEECH[:0]), "nothing in it"),
        (video(has_sound=False), "no audio track"),
        (random.Random(0).randbytes(5000), "not audio that can be read"),
        (aiff.getvalue(), "send wav, mp3"),
        (f"ffconcat version 1.0\nfile '{other}'\n".encode(), "not audio"),
        (f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{other}\n".encode(), "not audio"),
    ]:
        with pytest.raises(RequestError, match=complaint) as refused:
            await read(decoders, data)
        assert (refused.value.problem.status, refused.value.problem.param) == (400, "file")


async def test_a_decoder_is_confined_and_its_death_fails_one_file(decoders):
    await read(decoders, wav(SPEECH))
    await eventually(lambda: not fork_server(decoders).children())
    async with opened(decoders, LONG) as doomed:
        await doomed.read(0, 1)
        [decoder] = fork_server(decoders).children()
        assert decoder.rlimit(psutil.RLIMIT_NOFILE) == (0, 0)
        assert 0 < decoder.rlimit(psutil.RLIMIT_DATA)[1] <= 2**29
        async with opened(decoders, LONG) as other:
            decoder.kill()
            with pytest.raises(RequestError, match="crashed its decoder"):
                await doomed.read(0, 10**9)
            assert len(await other.read(0, 10**9)) == 300 * RATE * 2


async def test_a_decoder_that_hangs_is_given_up(decoders, monkeypatch):
    async with opened(decoders, LONG) as sound:
        await sound.read(0, 1)
        monkeypatch.setattr(recording, "MAX_SILENCE_S", 0.1)
        for decoder in (children := fork_server(decoders).children()):
            decoder.send_signal(signal.SIGSTOP)
        with pytest.raises(RequestError, match="too long to decode"):
            await sound.read(0, 10**9)
    for decoder in children:
        decoder.send_signal(signal.SIGCONT)
    await eventually(lambda: not fork_server(decoders).children())


async def test_the_process_that_forks_decoders_is_replaced(decoders):
    async with opened(decoders, LONG) as sound:
        await sound.read(0, 1)
        (server := fork_server(decoders)).kill()
        await eventually(lambda: server.status() == psutil.STATUS_ZOMBIE)
        assert np.array_equal(await read(decoders, wav(SPEECH)), SPEECH)
        assert len(await sound.read(0, 10**9)) == 300 * RATE * 2


async def test_decoders_are_bounded_and_a_file_that_has_ended_needs_none(decoders, monkeypatch):
    monkeypatch.setattr(decoders, "_places", asyncio.Semaphore(1))
    async with opened(decoders, LONG) as sound:
        with pytest.raises(RequestError, match="already reading"):
            await read(decoders, LONG)
        await sound.read(0, 10**9)
        assert np.array_equal(await read(decoders, wav(SPEECH)), SPEECH)


async def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(recording, "find_spec", lambda name: None)
    with pytest.raises(RequestError, match=r"install stanchion\[audio\]"):
        await read(Decoders(GatewaySettings()), wav(SPEECH))


@pytest.mark.slow
@pytest.mark.parametrize("num_mel_bins", [80, 128])
@pytest.mark.parametrize("click_at", [None, 0, 32_768, -1, -90, -250])
async def test_the_peak_is_that_of_transformers_features(decoders, num_mel_bins, click_at):
    from transformers import WhisperFeatureExtractor

    samples = np.resize(SPEECH // 400, 31 * RATE + 77)
    if click_at is not None:
        samples[click_at] = 32_000
    extract = WhisperFeatureExtractor(num_mel_bins)
    features = extract(as_floats(samples), sampling_rate=RATE, truncation=False, padding="longest")
    traits = msgspec.structs.replace(TRAITS, num_mel_bins=num_mel_bins)
    async with opened(decoders, wav(samples), traits) as sound:
        assert sound.survey.peak == pytest.approx(features.input_features.max() * 4 - 4, abs=1e-4)
