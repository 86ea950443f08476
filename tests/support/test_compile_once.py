"""A reused object file is never a stale one."""

import shutil

from tests.support.compile_once import main


def test_only_the_same_source_with_the_same_options_is_reused(tmp_path):
    def objects_after(folder_name, header, *options):
        (folder := tmp_path / folder_name).mkdir()
        (folder / "answer.h").write_text(header)
        (folder / "a.cpp").write_text("#include <answer.h>\nint answer() { return ANSWER; }")
        files = "-o", str(folder / "a.o"), "-c", str(folder / "a.cpp")
        status = main(tmp_path, shutil.which("c++"), f"-I{folder}", *options, *files)
        assert (folder / "a.o").exists() == (status == 0)
        return status, len(list(tmp_path.glob("*.o")))

    assert objects_after("first", "#define ANSWER 1") == (0, 1)
    assert objects_after("elsewhere", "#define ANSWER 1") == (0, 1)
    assert objects_after("another header", "#define ANSWER 2") == (0, 2)
    assert objects_after("another option", "#define ANSWER 2", "-O2") == (0, 3)
    assert objects_after("does not compile", "") == (1, 3)
    assert objects_after("does not preprocess", "#error") == (1, 3)
