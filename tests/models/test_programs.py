"""The peer programs, and the files that are made for them."""

import pytest

from benchmarks import host, program_files, programs
from benchmarks.peer_cache import Unavailable, made, run


def test_a_file_is_made_once_and_never_in_part(tmp_path):
    def fail(draft):
        draft.write_text("ha")
        raise OSError("the download broke")

    with pytest.raises(Unavailable, match="the download broke"):
        made(tmp_path / "model", fail)
    assert not (tmp_path / "model").exists()
    made(tmp_path / "model", lambda draft: draft.write_text("whole"))
    assert made(tmp_path / "model", fail).read_text() == "whole"


@pytest.mark.external
def test_whisper_transcribes_the_speech_on_a_fair_ggml():
    try:
        program, model, speech = programs.whisper("whisper-cli"), program_files.whisper_tiny(), program_files.speech()
    except Unavailable as error:
        pytest.skip(str(error))
    done = run(program, "-m", model, "-f", speech, "-t", "2", "--no-timestamps")
    assert done.stdout.strip() == program_files.SENTENCE
    assert all(f"{feature} = 1" in done.stderr for feature in (host.simd(), "LLAMAFILE") if feature)
