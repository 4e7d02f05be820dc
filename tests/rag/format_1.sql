-- What release 0.2.0 stored in PostgreSQL, from pg_dump. format_1.sqlite holds the same.
CREATE EXTENSION IF NOT EXISTS vector WITH SCHEMA public;
CREATE TABLE public.rag_passages (
    number bigint NOT NULL,
    id text NOT NULL,
    digest bytea NOT NULL,
    collection text,
    document text,
    version text,
    source text,
    metadata text NOT NULL,
    text text NOT NULL,
    attributes jsonb NOT NULL,
    words tsvector NOT NULL,
    vector public.halfvec(16) NOT NULL
);
ALTER TABLE ONLY public.rag_passages ALTER COLUMN words SET STORAGE MAIN;
ALTER TABLE ONLY public.rag_passages ALTER COLUMN vector SET STORAGE MAIN;
ALTER TABLE public.rag_passages ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.rag_passages_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.rag_settings (
    name text NOT NULL,
    value text NOT NULL
);
INSERT INTO public.rag_passages OVERRIDING SYSTEM VALUE VALUES (1, 'a', '\x5b24c2de0872bbc9dc463b24a8df7eef', NULL, NULL, NULL, 'a.md', '{"page":2,"tenant":"acme"}', 'Refunds take fourteen days', '{"page": [2], "source": ["a.md"], "tenant": ["acme"]}', '''day'':4 ''fourteen'':3 ''refund'':1 ''take'':2', '[0,0,0,0,0,0,0.40820312,0,0,0.81640625,0,0.40820312,0,0,0,0]');
INSERT INTO public.rag_passages OVERRIDING SYSTEM VALUE VALUES (2, 'b', '\x16a4eff079b2d710a056ee9227acbc35', NULL, NULL, NULL, NULL, '{}', '返品は十四日以内', '{}', '''は十'':3 ''以'':13 ''以内'':7 ''内'':14 ''十'':10 ''十四'':4 ''品'':9 ''品は'':2 ''四'':11 ''四日'':5 ''日'':12 ''日以'':6 ''返'':8 ''返品'':1', '[0,0,0,0,0,0,0,1,0,0,0,0,0,0,0,0]');
INSERT INTO public.rag_passages OVERRIDING SYSTEM VALUE VALUES (3, 'c', '\xfb17cebdaec80fb7321ad13f4d5df0e2', NULL, NULL, NULL, NULL, '{}', 'Order AB-12-3', '{}', '''12'':3 ''3'':4 ''ab'':2 ''order'':1', '[0,0,0,0,0,0,0,0,0.40820312,0,0,0.40820312,0,0.81640625,0,0]');
INSERT INTO public.rag_passages OVERRIDING SYSTEM VALUE VALUES (4, 'd', '\xd4052f4a61b9aa7ecd2a0a970a1119db', NULL, NULL, NULL, NULL, '{}', 'Order AB-3-12', '{}', '''12'':4 ''3'':3 ''ab'':2 ''order'':1', '[0,0,0,0,0,0,0,0,0.40820312,0,0,0.40820312,0,0.81640625,0,0]');
INSERT INTO public.rag_passages OVERRIDING SYSTEM VALUE VALUES (5, 'e03c478aad8f37179c207739480c1c0c', '\x3a538d0f7ca1c99174497f8b881a5039', 'shared', 'Wonka/roles.html', '4f53cda18c2baa0c-48e97ef0852957c7b702c52b914aae35:1', 'Wonka/roles.html', '{}', 'Role | Read | Delete
Cleaner | yes', '{"source": ["Wonka/roles.html"]}', '''cleaner'':4 ''delet'':3 ''read'':2 ''role'':1 ''yes'':5', '[0,0,0,0,0.3779297,0,0,0.7558594,0,0.3779297,0.3779297,0,0,0,0,0]');
INSERT INTO public.rag_settings VALUES ('format', '1');
INSERT INTO public.rag_settings VALUES ('embedder', 'words');
INSERT INTO public.rag_settings VALUES ('dimensions', '16');
SELECT pg_catalog.setval('public.rag_passages_number_seq', 6, true);
ALTER TABLE ONLY public.rag_passages
    ADD CONSTRAINT rag_passages_id_key UNIQUE (id);
ALTER TABLE ONLY public.rag_passages
    ADD CONSTRAINT rag_passages_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.rag_settings
    ADD CONSTRAINT rag_settings_pkey PRIMARY KEY (name);
CREATE INDEX rag_passages_attributes_idx ON public.rag_passages USING gin (attributes jsonb_path_ops);
CREATE INDEX rag_passages_digest_idx ON public.rag_passages USING btree (digest);
CREATE INDEX rag_passages_hnsw ON public.rag_passages USING hnsw (vector public.halfvec_ip_ops);
CREATE INDEX rag_passages_md5_md51_idx ON public.rag_passages USING btree (md5(collection), md5(document));
CREATE INDEX rag_passages_words_idx ON public.rag_passages USING gin (words);
