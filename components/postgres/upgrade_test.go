//go:build linux

package postgres_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestUpgrade(t *testing.T) {
	t.Parallel()
	older := pgtest.Options(t)
	newer := older
	if newer.Programs, newer.Major = filepath.Dir(testTool(t, "postgres16")), 16; older.Major > newer.Major {
		older, newer = newer, older
	}
	rows := func(options postgres.Embedded, statement string) (count int) {
		server, err := postgres.Start(t.Context(), options)
		must(t, err)
		pool, err := server.Open(t.Context(), postgres.Database{Name: "tenant", Create: true, Connections: 1})
		must(t, err)
		must(t, pool.Migrate(t.Context(), "part", `CREATE TABLE t (n int PRIMARY KEY)`))
		_, err = pool.Exec(t.Context(), statement)
		must(t, err)
		must(t, pool.QueryRow(t.Context(), `SELECT count(*) FROM t`).Scan(&count))
		pool.Close()
		must(t, server.Close())
		return count
	}
	rows(older, `INSERT INTO t SELECT generate_series(1, 1000)`)
	upgrade := postgres.Upgrade{Dir: older.Dir, Programs: newer.Programs, Major: newer.Major, OldPrograms: older.Programs, OldTree: filepath.Dir(older.Programs)}

	broken := upgrade
	broken.Programs = filepath.Join(t.TempDir(), "bin")
	if err := broken.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "initdb") {
		t.Errorf("without the new programs: %v", err)
	}
	if got := rows(older, `INSERT INTO t VALUES (1001)`); got != 1001 {
		t.Errorf("%d rows after an upgrade that failed", got)
	}

	must(t, upgrade.Run(t.Context()))
	if got := rows(newer, `INSERT INTO t VALUES (1002)`); got != 1002 {
		t.Errorf("%d rows after the upgrade", got)
	}
}
