"""The database tables. A change requires a migration and a matching REVISION.

Times are Unix timestamps in seconds. A JSON column may gain fields, but existing fields keep their
names and meanings.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)

REVISION = "0004"

# Constraints have names so that a later migration can alter them on SQLite.
metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)
_Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite autoincrements only INTEGER.

# The config version: one row, incremented by each change to keys, deployments, aliases or
# withdrawals.
edition = Table("edition", metadata, Column("number", BigInteger, nullable=False))

# A key is never deleted: audit records, files and the prefix cache refer to its id.
keys = Table(
    "keys",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("prefix", Text, nullable=False, unique=True),  # the public start of the token
    Column("digest", Text, nullable=False),  # SHA-256 of the whole token, in hex
    Column("role", Text, nullable=False),  # application | metrics
    Column("models", JSON, nullable=False),  # allowed model names; an empty list allows all
    Column("pool", Text),
    Column("requests_per_minute", BigInteger),
    Column("tokens_per_minute", BigInteger),
    Column("concurrency", BigInteger),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    Column("revoked", Double),
    sqlite_autoincrement=True,
)

# Each key's rate limit usage at time `updated`. Usage decays at the limit's rate (a leaky bucket).
spending = Table(
    "spending",
    metadata,
    Column("key_id", ForeignKey("keys.id"), primary_key=True, autoincrement=False),
    Column("requests", Double, nullable=False),
    Column("tokens", Double, nullable=False),
    Column("updated", Double, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("request_id", Text, nullable=False, unique=True),
    Column("started", Double, nullable=False, index=True),
    Column("ended", Double),  # null while the request runs
    Column("server", Text, nullable=False),  # the id of the coordinator process
    Column("client", Text, nullable=False),
    Column("route", Text, nullable=False),
    Column("key_id", Integer),  # null if no known key was sent
    Column("requested", Text),  # the body's `model`
    Column("model", Text),  # This and the next five columns identify what served the request.
    Column("version", Text),
    Column("adapter", Text),
    Column("fingerprint", Text),
    Column("pool", Text),
    Column("node", Text),
    Column("attempts", Integer, nullable=False),
    Column("prompt_tokens", BigInteger),  # null where no node reported a count
    Column("cached_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("outcome", Text, nullable=False),  # running | ok | refused | cancelled | failed | lost
    Column("status", Integer),
    Column("code", Text),
    Column("error", Text),
    Column("prompt", Text),  # JSON; this and `reply` are stored only with --audit-content
    Column("reply", Text),
    Column("user", Text),  # the end user that the body names; the client chooses it freely
)
# `Database` adds `postgresql_where` when needed, because passing it here would import that dialect.
running_index = Index("ix_audit_running", audit.c.key_id, sqlite_where=text("ended IS NULL"))

files = Table(
    "files",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("owner", Integer, nullable=False, index=True),  # a key's id; 0 without a key
    Column("filename", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("text_size", BigInteger, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double, index=True),  # Deletion sets this; chunks are deleted later.
    Column("complete", Boolean, nullable=False),
    sqlite_autoincrement=True,
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file", _Serial, ForeignKey("files.number"), primary_key=True),
    Column("part", Text, primary_key=True),  # content | text
    Column("position", BigInteger, primary_key=True),  # byte offset within the part
    Column("data", LargeBinary, nullable=False),
)

responses = Table(
    "responses",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("owner", Integer, nullable=False),  # a key's id; 0 without a key
    Column("size", BigInteger, nullable=False),  # the bytes charged to the owner's quota
    Column("expires", Double, nullable=False, index=True),
    Column("complete", Boolean, nullable=False),
    Index("ix_responses_owner_number", "owner", "number"),  # the order of eviction
    sqlite_autoincrement=True,
)

response_chunks = Table(
    "response_chunks",
    metadata,
    Column("response", _Serial, ForeignKey("responses.number"), primary_key=True),
    Column("part", Text, primary_key=True),  # response | input | output
    Column("position", BigInteger, primary_key=True),  # byte offset within the part
    Column("data", LargeBinary, nullable=False),
)

# The sum of responses.size for each owner, so that a write does not scan the owner's responses.
response_usage = Table(
    "response_usage",
    metadata,
    Column("owner", Integer, primary_key=True, autoincrement=False),
    Column("size", BigInteger, nullable=False),
)

# The result files are incomplete rows of `files` until the batch ends. Their `size` is the
# committed length, and changes in the same transaction as `progress` and `answered`.
batches = Table(
    "batches",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("owner", Integer, nullable=False),  # a key's id; 0 without a key
    Column("endpoint", Text, nullable=False),
    Column("input_file_id", Text, nullable=False),  # Its chunks are kept until the batch ends.
    Column("output_file_id", Text),  # This and the next become null if the file ends up empty.
    Column("error_file_id", Text),
    Column("result_lifetime", Integer, nullable=False),  # of those files, in seconds
    Column("labels", JSON),  # the request's `metadata`
    Column("model", Text),  # Only a server that has this model runs the batch.
    Column("status", Text, nullable=False),  # rpc.batches.BatchStatus
    Column("progress", JSON, nullable=False),  # rpc.batches.BatchProgress
    Column("answered", LargeBinary, nullable=False),  # a bit for each request with a result
    Column("coordinator", Text),  # While it lives, no other coordinator assigns the batch.
    Column("claim", Text),  # the token of the only worker that may write results
    Column("created", Double, nullable=False),
    Column("expires", Double, nullable=False),
    Column("started", Double),
    Column("cancel_requested", Double),
    Column("ended", Double, index=True),
    Index("ix_batches_owner_number", "owner", "number"),
    sqlite_autoincrement=True,
)

deployments = Table(
    "deployments",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("model", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("replicas", Integer, nullable=False),
    Column("weights", JSON, nullable=False),  # rpc.nodes.WeightsSpec
    Column("rollout", Text),  # the action once it is ready: beside | default | replace
    Column("created", Double, nullable=False),
    UniqueConstraint("model", "version", "pool"),
    sqlite_autoincrement=True,
)

# A model's default version is its alias "default".
aliases = Table(
    "aliases",
    metadata,
    Column("model", Text, primary_key=True),
    Column("alias", Text, primary_key=True),
    Column("version", Text, nullable=False),
)

# Startup models that have been undeployed. A row applies until its server restarts.
withdrawals = Table(
    "withdrawals",
    metadata,
    Column("server", Text, primary_key=True),
    Column("model", Text, primary_key=True),
)

# The latest heartbeat of each server. A row is not needed after its server exits.
servers = Table(
    "servers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("seen", Double, nullable=False),
    Column("status", JSON, nullable=False),
)

authorities = Table(
    "authorities",
    metadata,
    Column("name", Text, primary_key=True),  # https | link
    Column("certificate", Text, nullable=False),  # PEM
    Column("private_key", Text, nullable=False),
)
