"""A transcription goes on elsewhere when its worker dies, and is the one that would have been."""

import pytest

from tests.harness.fleet import kill, open_fleet
from tests.harness.servers import wait_until
from tests.speech import audio_file, speak_for

SMALL_WORKERS = {"STANCHION_THREADS": "1", "STANCHION_KV_CACHE_MEMORY": "256M"}


@pytest.mark.slow
def test_a_recording_survives_its_workers_death(tmp_path):
    with open_fleet(tmp_path, env=SMALL_WORKERS) as fleet:
        fleet.model = "openai/whisper-tiny"
        fleet.ensure(worker=2)
        create = fleet.client.audio.transcriptions.create
        fields = {"file": audio_file(speak_for(150), "flac"), "model": fleet.model}
        expected = create(**fields, extra_body={"cache_salt": "other"}).text
        events = create(**fields, stream=True)
        first = next(events)

        def busy():
            workers = fleet.alive("worker")
            return [w for w in workers if fleet.gauge(w, "stanchion_worker_sequences")]

        kill(wait_until(busy, "a worker with the window")[0])
        *deltas, done = events
        assert "".join(event.delta for event in [first, *deltas]) == done.text == expected
        assert fleet.metric("stanchion_failovers_total") > 0
        assert fleet.metric("stanchion_key_audio_seconds_total") > 300
