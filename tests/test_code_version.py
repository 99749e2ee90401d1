from maculink.code_version import compute_source_digest

SOURCE = 'def is_large(value):\n    """Compare."""\n    # A comment.\n    return value > 0.5\n'


def test_digest_follows_code_but_not_documentation(tmp_path):
    def compute_digest(source):
        (tmp_path / "module.py").write_text(source)
        return compute_source_digest(tmp_path / "module.py")

    assert compute_digest(SOURCE.replace("0.5", "0.6")) != compute_digest(SOURCE)
    reworded = SOURCE.replace("Compare.", "Compare\n    two values.").replace("A comment", "More")
    assert compute_digest(reworded + "\n") == compute_digest(SOURCE)
