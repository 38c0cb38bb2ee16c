//go:build linux

package postgres_test

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/berth/berth/components/postgres/pgtest"
)

func TestDumpAndLoad(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), pgtest.Start(t, pgtest.Options(t))
	from, to := pgtest.Open(t, server, "from"), pgtest.Open(t, server, "to")
	_, err := from.Exec(ctx, `CREATE TABLE owners (id text COLLATE "C" PRIMARY KEY, gone int, port int UNIQUE CHECK (port > 0), at timestamptz NOT NULL DEFAULT now());
		ALTER TABLE owners DROP gone;
		CREATE TABLE "all; keys" (owner text REFERENCES owners ON DELETE CASCADE, value bytea, names text[]);
		CREATE INDEX ON "all; keys" (value) WHERE owner IS NOT NULL;
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
		INSERT INTO owners VALUES (E'a\t\\.\n', 1); INSERT INTO "all; keys" VALUES (E'a\t\\.\n', '\x00ff', '{a,"b c"}'), (NULL, NULL, NULL);
		CREATE TRIGGER refuse BEFORE INSERT ON owners FOR EACH ROW EXECUTE FUNCTION refuse()`)
	must(t, err)
	dump := func(name string, each func(table string, body io.Reader) error) (string, error) {
		snapshot, err := server.Snapshot(ctx, name, nil)
		must(t, err)
		defer snapshot.Close()
		var all strings.Builder
		err = snapshot.Dump(ctx, func(table string, body func(io.Writer) error) error {
			var part bytes.Buffer
			must(t, body(io.MultiWriter(&part, &all)))
			return each(table, &part)
		})
		return all.String(), err
	}
	drop := func(string, io.Reader) error { return nil }
	original, err := dump("from", func(table string, body io.Reader) error { return to.Load(ctx, table, body) })
	must(t, err)
	if loaded, err := dump("to", drop); err != nil || loaded != original {
		t.Errorf("the original is\n%s\nand the copy\n%s\n%v", original, loaded, err)
	}
	for _, part := range []string{`COLLATE "C"`, "DEFAULT now()", "UNIQUE", "CHECK", "ON DELETE CASCADE", "WHERE (owner IS NOT NULL)", "RAISE", "CREATE TRIGGER", `\\x00ff`} {
		if !strings.Contains(original, part) {
			t.Errorf("%s is not in\n%s", part, original)
		}
	}

	_, err = from.Exec(ctx, `CREATE SEQUENCE numbers`)
	must(t, err)
	if _, err := dump("from", drop); err == nil || !strings.Contains(err.Error(), "numbers is not a table") {
		t.Errorf("a sequence gives %v", err)
	}
}
