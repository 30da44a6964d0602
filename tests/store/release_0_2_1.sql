-- A dump of a database written by the server and CLI of release 0.2.1. Do not regenerate it.
-- Some rows are omitted for size, paths are shortened, and `authorities` (private keys) is empty.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE aliases (
	model TEXT NOT NULL,
	alias TEXT NOT NULL,
	version TEXT NOT NULL,
	CONSTRAINT pk_aliases PRIMARY KEY (model, alias)
);
INSERT INTO "aliases" VALUES('tiny','default','1');
INSERT INTO "aliases" VALUES('whole','default','1');
INSERT INTO "aliases" VALUES('tiny','canary','v2');
CREATE TABLE audit (
	number INTEGER NOT NULL,
	request_id TEXT NOT NULL,
	started DOUBLE NOT NULL,
	ended DOUBLE,
	server TEXT NOT NULL,
	client TEXT NOT NULL,
	route TEXT NOT NULL,
	key_id INTEGER,
	requested TEXT,
	model TEXT,
	version TEXT,
	adapter TEXT,
	fingerprint TEXT,
	pool TEXT,
	node TEXT,
	attempts INTEGER NOT NULL,
	prompt_tokens BIGINT,
	cached_tokens BIGINT,
	output_tokens BIGINT,
	outcome TEXT NOT NULL,
	status INTEGER,
	code TEXT,
	error TEXT,
	prompt TEXT,
	reply TEXT,
	CONSTRAINT pk_audit PRIMARY KEY (number),
	CONSTRAINT uq_audit_request_id UNIQUE (request_id)
);
INSERT INTO "audit" VALUES(1,'9369fd3063b38d59e6fd94d4',1799407409.3987372,1799407414.6192772,'daae0588fc4921d3','127.0.0.1','POST /v1/files',1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'ok',200,NULL,NULL,NULL,NULL);
INSERT INTO "audit" VALUES(5,'91ea88f08f5d4895a32ab404',1799407424.7789478,1799407425.2753146,'daae0588fc4921d3','127.0.0.1','POST /v1/completions',1,'chat','chat','startup',NULL,'q8-avx2-c13d7a4e92','default','vm',1,3,0,6,'ok',200,NULL,NULL,'{"type":"Generation","source":{"type":"Prompts","items":["The sky is"],"echo":false},"sampling":{"temperature":0.0,"top_logprobs":0},"n":1,"max_tokens":6,"max_reasoning_tokens":null,"stop":[],"stop_tokens":[],"ignore_eos":false,"format":null}','[{"index":0,"text":" a canvas of colors, with"}]');
INSERT INTO "audit" VALUES(6,'73a56beffce539e2db175d49',1799407425.2897165,1799407425.3778732,'daae0588fc4921d3','127.0.0.1','POST /v1/completions',1,'tiny-sql','tiny-sql','1','sql','q8-avx2-e546e02066','default','vm',1,3,0,6,'ok',200,NULL,NULL,'{"type":"Generation","source":{"type":"Prompts","items":["The sky is"],"echo":false},"sampling":{"temperature":0.0,"top_logprobs":0},"n":1,"max_tokens":6,"max_reasoning_tokens":null,"stop":[],"stop_tokens":[],"ignore_eos":false,"format":null}','[{"index":0,"text":" neur transcend sidewalks sidewalksheadingeron"}]');
INSERT INTO "audit" VALUES(8,'de5bdc8d15296a82f1b8e4e2',1799407425.5344653,1799407425.5631394,'daae0588fc4921d3','127.0.0.1','POST /v1/completions',1,'absent',NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'refused',404,'model_not_found','The model ''absent'' is not served here. Served: chat, tiny, tiny-sql, whole-sql.',NULL,NULL);
INSERT INTO "audit" VALUES(9,'dd7d04b1cddfa1d786d1d7f0',1799407425.5707059,1799407425.5708108,'daae0588fc4921d3','127.0.0.1','POST /v1/completions',4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'refused',401,'invalid_api_key','The API key is revoked.',NULL,NULL);
INSERT INTO "audit" VALUES(10,'e1f9f58f400687a0ffbac3ed',1799407425.586241,1799407425.6022005,'daae0588fc4921d3','127.0.0.1','POST /v1/completions',2,'chat',NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'refused',403,'model_not_allowed','This key may not use the model ''chat''.',NULL,NULL);
INSERT INTO "audit" VALUES(12,'cd391a1ffdbd51225e1ea0f6',1799407426.338491,1799407426.3626499,'daae0588fc4921d3','127.0.0.1','POST /v1/completions',5,'tiny',NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'refused',429,'rate_limit_exceeded','This key is at its limit of 1 tokens a minute. Try again in 30180 s.',NULL,NULL);
CREATE TABLE authorities (
	name TEXT NOT NULL,
	certificate TEXT NOT NULL,
	private_key TEXT NOT NULL,
	CONSTRAINT pk_authorities PRIMARY KEY (name)
);
CREATE TABLE deployments (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	model TEXT NOT NULL,
	version TEXT NOT NULL,
	pool TEXT NOT NULL,
	replicas INTEGER NOT NULL,
	weights JSON NOT NULL,
	rollout TEXT,
	created DOUBLE NOT NULL,
	CONSTRAINT uq_deployments_model_version_pool UNIQUE (model, version, pool)
);
INSERT INTO "deployments" VALUES(1,'tiny','1','default',1,'{"source": "/models/tiny", "adapters": {"sql": "/models/lora"}}',NULL,1799407376.1611569);
INSERT INTO "deployments" VALUES(2,'tiny','v2','default',1,'{"source": "/models/tiny", "precision": "q4"}',NULL,1799407386.6061149);
INSERT INTO "deployments" VALUES(3,'whole','1','default',1,'{"source": "/models/tiny", "adapters": {"sql": "/models/lora"}, "merged": true}',NULL,1799407397.7840686);
CREATE TABLE edition (
	number BIGINT NOT NULL
);
INSERT INTO "edition" VALUES(19);
CREATE TABLE file_chunks (
	file INTEGER NOT NULL,
	part TEXT NOT NULL,
	position BIGINT NOT NULL,
	data BLOB NOT NULL,
	CONSTRAINT pk_file_chunks PRIMARY KEY (file, part, position),
	CONSTRAINT fk_file_chunks_file FOREIGN KEY(file) REFERENCES files (number)
);
INSERT INTO "file_chunks" VALUES(1,'content',0,X'54686520636F646520776F72642069732068C3A9726F6E2E0A');
INSERT INTO "file_chunks" VALUES(1,'text',0,X'54686520636F646520776F72642069732068C3A9726F6E2E0A');
CREATE TABLE files (
	number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	id TEXT NOT NULL,
	owner INTEGER NOT NULL,
	filename TEXT NOT NULL,
	purpose TEXT NOT NULL,
	size BIGINT NOT NULL,
	text_size BIGINT NOT NULL,
	created DOUBLE NOT NULL,
	expires DOUBLE,
	complete BOOLEAN NOT NULL,
	CONSTRAINT uq_files_id UNIQUE (id)
);
INSERT INTO "files" VALUES(1,'file-6bd7ef61a2fd449566ee7575',1,'notes.txt','user_data',25,25,1799407414.4847298,NULL,1);
INSERT INTO "files" VALUES(3,'file-b9847376cd6458d5fbb38e58',1,'','user_data',1,1,1799407424.6623035,1799407424.735889,0);
CREATE TABLE keys (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	prefix TEXT NOT NULL,
	digest TEXT NOT NULL,
	role TEXT NOT NULL,
	models JSON NOT NULL,
	pool TEXT,
	requests_per_minute BIGINT,
	tokens_per_minute BIGINT,
	concurrency BIGINT,
	created DOUBLE NOT NULL,
	expires DOUBLE,
	revoked DOUBLE,
	CONSTRAINT uq_keys_prefix UNIQUE (prefix)
);
INSERT INTO "keys" VALUES(1,'app','tk_d0a3436db5b6','947b68e8fd671aecf30cc44abee80ffd334e1a518eeeb78d420850395c7e45f6','application','[]',NULL,600,100000,8,1799407293.9641805,4953007293.8134041,NULL);
INSERT INTO "keys" VALUES(2,'scoped','tk_6485dbc07ce9','441cfe29dc566ffaf434a0beb162d6f79824e8098652e66c69794d41380a6c69','application','["tiny"]','default',NULL,NULL,NULL,1799407300.7932828,NULL,NULL);
INSERT INTO "keys" VALUES(3,'monitor','tk_45aaca65eccf','5f429e70f6dbdb8b2253de4f13c9731ba33b46ec9d04c24336778e067986c794','metrics','[]',NULL,NULL,NULL,NULL,1799407307.5688624,NULL,NULL);
INSERT INTO "keys" VALUES(4,'revoked','tk_5594f8df2d3d','759b50458ed41919ce2bad70335540135cd79989c8533f279cbfe9ee42bcebb3','application','[]',NULL,NULL,NULL,NULL,1799407313.7151656,NULL,1799407327.2715507);
INSERT INTO "keys" VALUES(5,'spent','tk_fbbe0b1e1f32','0f29d6f73069c755314cbd502a4c438194fdab4de436e7dc036b8d4a2dfcb0c8','application','[]',NULL,NULL,1,NULL,1799407319.6853435,NULL,NULL);
CREATE TABLE servers (
	id TEXT NOT NULL,
	seen DOUBLE NOT NULL,
	status JSON NOT NULL,
	CONSTRAINT pk_servers PRIMARY KEY (id)
);
INSERT INTO "servers" VALUES('tiercel-750y3285',1799407430.0995233,'{"id": "tiercel-750y3285", "coordinator": "daae0588fc4921d3", "host": "vm", "pid": 22918, "startup": [], "nodes": [{"name": "vm", "address": "/run/tiercel-750y3285/node-0.sock", "state": "up", "pid": 22917, "device": "cpu: 1 threads, avx2", "replicas": [{"deployment": "1", "state": "ready", "error": "", "created": 1799407377, "context": 1024, "precision": "q8", "fingerprints": {"": "q8-avx2-08c49c5fcd", "sql": "q8-avx2-e546e02066"}, "running": 0, "waiting": 0, "elsewhere": 0, "full": false, "kv_used": 0.0, "preemptions": 0, "step_seconds": 0.0, "task": "chat"}, {"deployment": "2", "state": "ready", "error": "", "created": 1799407388, "context": 1024, "precision": "q4", "fingerprints": {"": "q4-avx2-3f48a1f78b"}, "running": 0, "waiting": 0, "elsewhere": 0, "full": false, "kv_used": 0.0, "preemptions": 0, "step_seconds": 0.0, "task": "chat"}, {"deployment": "3", "state": "ready", "error": "", "created": 1799407399, "context": 1024, "precision": "q8", "fingerprints": {"sql": "q8-avx2-f7d967455e"}, "running": 0, "waiting": 0, "elsewhere": 0, "full": false, "kv_used": 0.0, "preemptions": 0, "step_seconds": 0.0, "task": "chat"}], "last_error": "", "last_error_time": 0.0}]}');
CREATE TABLE spending (
	key_id INTEGER NOT NULL,
	requests DOUBLE NOT NULL,
	tokens DOUBLE NOT NULL,
	updated DOUBLE NOT NULL,
	CONSTRAINT pk_spending PRIMARY KEY (key_id),
	CONSTRAINT fk_spending_key_id FOREIGN KEY(key_id) REFERENCES keys (id)
);
INSERT INTO "spending" VALUES(1,0.63362932205200195,0.0,1799407425.5712128);
INSERT INTO "spending" VALUES(2,0.0,0.0,0.0);
INSERT INTO "spending" VALUES(3,0.0,0.0,0.0);
INSERT INTO "spending" VALUES(4,0.0,0.0,0.0);
INSERT INTO "spending" VALUES(5,0.0,502.98754680554066,1799407426.3859911);
CREATE TABLE withdrawals (
	server TEXT NOT NULL,
	model TEXT NOT NULL,
	CONSTRAINT pk_withdrawals PRIMARY KEY (server, model)
);
INSERT INTO "withdrawals" VALUES('tiercel-750y3285','tiny');
INSERT INTO "withdrawals" VALUES('tiercel-750y3285','whole');
INSERT INTO "withdrawals" VALUES('tiercel-750y3285','chat');
CREATE INDEX ix_audit_started ON audit (started);
CREATE INDEX ix_audit_running ON audit (key_id) WHERE ended IS NULL;
CREATE INDEX ix_files_owner ON files (owner);
CREATE INDEX ix_files_expires ON files (expires);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('keys',5);
INSERT INTO "sqlite_sequence" VALUES('deployments',3);
INSERT INTO "sqlite_sequence" VALUES('files',3);
COMMIT;
