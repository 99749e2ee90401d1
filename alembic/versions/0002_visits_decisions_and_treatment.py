"""Stored results, decisions for an eye, treatment, blind reads, merges and silent mode."""

import json
from contextlib import suppress

import sqlalchemy as sa
from alembic import op
from pydantic import TypeAdapter

from maculink.db.search_text import build_search_id, build_search_text
from maculink.db.types import NulSafeString
from maculink.domain.identity import StudyIdentity

revision = "0002"
down_revision = "0001"

_DISEASE_CODES = {"amd", "lone_fluid", "other_disease", "wet_amd"}


def upgrade() -> None:
    _add_columns()
    _create_tables()
    _split_review_rank()
    _clear_resolved_conflicts()
    _index_search()


def _add_columns() -> None:
    for name in ("is_reopened", "is_alerted"):
        op.add_column(
            "regrade_items",
            sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()),
        )
    for name in ("is_silent", "is_awaiting_read", "is_triage_pending", "is_treated"):
        op.add_column(
            "studies", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.add_column(
        "studies", sa.Column("decision_count", sa.Integer(), nullable=False, server_default="0")
    )
    for table, name, column_type in (
        ("studies", "matched_patient_id", sa.Integer()),
        ("studies", "released_at", sa.DateTime()),
        ("studies", "unreported_since", sa.DateTime()),
        ("studies", "report_scheduled_at", sa.DateTime()),
        ("studies", "acquisitions", sa.Text()),
        ("studies", "triage_version", sa.String()),
        ("grades", "code_version", sa.String()),
        ("regrade_runs", "counts", sa.Text()),
        ("report_files", "content_key", sa.String()),
        ("decisions", "details", sa.Text()),
        ("decisions", "request_digest", sa.String()),
    ):
        op.add_column(table, sa.Column(name, column_type))
    _create_index("instances", "study_id", "grade_id")


def _create_tables() -> None:
    _create_table("reserved_study_ids")
    _create_table(
        "pending_retrievals",
        sa.Column("study_instance_uid", sa.String(), nullable=False),
        sa.Column("requested_at", sa.DateTime(), nullable=False),
    )
    _create_index("pending_retrievals", "study_instance_uid")
    _create_table(
        "clock_readings",
        sa.Column("boot_id", sa.String(), nullable=False),
        sa.Column("read_at", sa.DateTime(), nullable=False),
        sa.Column("uptime_seconds", sa.Double(), nullable=False),
        sa.Column("jumps", sa.Text(), nullable=False),
        sa.UniqueConstraint("boot_id"),
    )
    _create_table(
        "transfer_failures",
        _make_foreign_key("study_id", "studies"),
        sa.Column("series_instance_uid", sa.String(), nullable=False),
        sa.Column("sop_instance_uid", sa.String()),
        sa.Column("reason", sa.String(), nullable=False),
        sa.Column("occurred_at", sa.DateTime(), nullable=False),
    )
    _create_table(
        "treatment_marks",
        _make_foreign_key("study_id", "studies"),
        sa.Column("eye", sa.String(16), nullable=False),
        sa.Column("is_under_treatment", sa.Boolean(), nullable=False),
        sa.Column("effective_on", sa.Date(), nullable=False),
        sa.Column("username", sa.String(), nullable=False),
        sa.Column("recorded_at", sa.DateTime(), nullable=False),
    )
    _create_table(
        "injections",
        _make_foreign_key("study_id", "studies"),
        sa.Column("eye", sa.String(16), nullable=False),
        sa.Column("injected_on", sa.Date(), nullable=False),
        sa.Column("drug", sa.String(), nullable=False),
        sa.Column("username", sa.String(), nullable=False),
        sa.Column("recorded_at", sa.DateTime(), nullable=False),
    )
    _create_table(
        "blind_reads",
        _make_foreign_key("study_id", "studies"),
        sa.Column("eye", sa.String(16)),
        sa.Column("urgency", sa.String(16), nullable=False),
        sa.Column("findings", sa.Text(), nullable=False),
        sa.Column("outcome", sa.String(16)),
        sa.Column("username", sa.String(), nullable=False),
        sa.Column("recorded_at", sa.DateTime(), nullable=False),
        sa.UniqueConstraint("study_id", "eye"),
    )
    _create_table(
        "patient_merges",
        _make_foreign_key("source_patient_id", "patients"),
        _make_foreign_key("target_patient_id", "patients"),
        sa.Column("actor", sa.String(), nullable=False),
        sa.Column("merged_at", sa.DateTime(), nullable=False),
        sa.Column("undone_at", sa.DateTime()),
    )
    for table in ("transfer_failures", "treatment_marks", "injections"):
        _create_index(table, "study_id")
    _create_index("blind_reads", "recorded_at")
    _create_index("patient_merges", "source_patient_id")
    _create_index("patient_merges", "target_patient_id")


def _split_review_rank() -> None:
    """Keep rank 2 for suspected disease, and insert rank 3 for technical reviews."""
    connection = op.get_bind()
    connection.execute(sa.text("UPDATE studies SET place = place + 1 WHERE place >= 3"))
    reviews = connection.execute(sa.text("SELECT id, reason, summary FROM studies WHERE place = 2"))
    technical = [{"id": row.id} for row in reviews if not _is_disease_suspected(row)]
    if technical:
        connection.execute(sa.text("UPDATE studies SET place = 3 WHERE id = :id"), technical)


def _clear_resolved_conflicts() -> None:
    """Release 0.1 kept a conflict after the other study was withdrawn. A re-grade applies this."""
    op.execute("""
        UPDATE studies SET conflict = NULL
        WHERE conflict IS NOT NULL AND withdrawn_at IS NULL AND NOT EXISTS (
            SELECT 1 FROM studies other
            WHERE other.study_instance_uid = studies.study_instance_uid
                AND other.id != studies.id AND other.withdrawn_at IS NULL
        ) AND NOT EXISTS (
            SELECT 1 FROM instances own
            JOIN instances shared ON shared.sop_instance_uid = own.sop_instance_uid
            JOIN studies other ON other.id = shared.study_id
            WHERE own.study_id = studies.id
                AND other.id != studies.id AND other.withdrawn_at IS NULL
        )
    """)


def _is_disease_suspected(study: sa.Row) -> bool:
    eyes = json.loads(study.summary)["eyes"] if study.summary else []
    return study.reason.startswith("Set by ") or any(
        reason["urgency"] == "review" and reason["code"] in _DISEASE_CODES
        for eye in eyes
        for reason in eye["concerns"]
    )


def _index_search() -> None:
    """Rebuild the search columns, and index them and the worklist's new filters."""
    op.add_column("studies", sa.Column("search_id", sa.String(), nullable=False, server_default=""))
    connection, adapter, last_id = op.get_bind(), TypeAdapter(StudyIdentity), 0
    next_batch = sa.text("SELECT id, identity FROM studies WHERE id > :id ORDER BY id LIMIT 2000")
    update = sa.text("UPDATE studies SET search_id = :key, search_text = :text WHERE id = :id")
    update = update.bindparams(
        *(sa.bindparam(name, type_=NulSafeString) for name in ("key", "text"))
    )
    while rows := connection.execute(next_batch, {"id": last_id}).all():
        identities = {row.id: adapter.validate_json(row.identity) for row in rows}
        values = [
            {"id": key, "key": build_search_id(value.patient.id), "text": build_search_text(value)}
            for key, value in identities.items()
        ]
        connection.execute(update, values)
        last_id = rows[-1].id
    _create_index("studies", "search_id")
    _create_index("studies", "is_treated", "open", "place", "waiting_since", "id")
    _create_index("studies", "is_awaiting_read", "open", "waiting_since", "id")
    _create_substring_index("studies", "search_text")
    _create_substring_index("audit", "actor")


def _create_substring_index(table: str, column: str) -> None:
    connection, name = op.get_bind(), f"ix_{table}_{column}"
    if connection.dialect.name == "postgresql":
        # A role that may not install pg_trgm must still be able to upgrade; search is then slower.
        with suppress(sa.exc.DBAPIError), connection.begin_nested():
            op.execute("CREATE EXTENSION IF NOT EXISTS pg_trgm")
            op.execute(f"CREATE INDEX {name} ON {table} USING gin ({column} gin_trgm_ops)")
    op.create_index(name, table, [column], if_not_exists=True)


def _create_table(name: str, *items: sa.schema.SchemaItem) -> None:
    op.create_table(name, sa.Column("id", sa.Integer(), primary_key=True), *items)


def _make_foreign_key(name: str, table: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer(), sa.ForeignKey(f"{table}.id"), nullable=False)


def _create_index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns))
