//go:build linux

package postgres

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/jackc/pgx/v5"
)

// These write the statements that make a database's schema again. They know only the kinds of objects that Berth's own tables use.
// pg_dump would have to be as new as an external server, and its output is not read by an older one.
const (
	ownTables = `SELECT oid, quote_ident(relname) AS name FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'`

	beforeRows = `SELECT format('CREATE TABLE %s (%s)', t.name, string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
			'COLLATE ' || quote_ident(nullif(collname, 'default')), 'DEFAULT ' || pg_get_expr(adbin, adrelid), CASE WHEN attnotnull THEN 'NOT NULL' END),
			', ' ORDER BY attnum))
		FROM (` + ownTables + `) t JOIN pg_attribute ON attrelid = t.oid AND attnum > 0 AND NOT attisdropped
		LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) LEFT JOIN pg_collation c ON c.oid = attcollation
		GROUP BY t.name ORDER BY t.name`

	afterRows = `WITH t AS (` + ownTables + `) SELECT statement FROM (
		SELECT CASE contype WHEN 'f' THEN 3 ELSE 1 END AS step, format('ALTER TABLE %s ADD CONSTRAINT %I %s', t.name, conname, pg_get_constraintdef(c.oid)) AS statement
			FROM t JOIN pg_constraint c ON conrelid = t.oid WHERE contype IN ('p', 'u', 'c', 'f')
		UNION ALL SELECT 2, pg_get_indexdef(indexrelid) FROM t JOIN pg_index ON indrelid = t.oid
			WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND contype IN ('p', 'u'))
		UNION ALL SELECT 4, pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace AND pg_get_userbyid(proowner) = current_user
		UNION ALL SELECT 5, pg_get_triggerdef(g.oid) FROM t JOIN pg_trigger g ON tgrelid = t.oid WHERE NOT tgisinternal
		) AS steps ORDER BY step, statement`

	otherObjects = `SELECT relname::text FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind NOT IN ('r', 'i') AND pg_get_userbyid(relowner) = current_user`
)

// Dump calls add with SQL, then with each table's rows in the text format of COPY, and then with SQL again. For SQL, table is empty.
func (s *Snapshot) Dump(ctx context.Context, add func(table string, body func(io.Writer) error) error) error {
	var lists [4][]string
	for i, query := range []string{otherObjects, beforeRows, `SELECT relname::text FROM pg_class WHERE oid IN (SELECT oid FROM (` + ownTables + `) t) ORDER BY 1`, afterRows} {
		rows, _ := s.Query(ctx, query)
		var err error
		if lists[i], err = pgx.CollectRows(rows, pgx.RowTo[string]); err != nil {
			return fmt.Errorf("read the schema: %w", err)
		}
	}
	others, before, tables, after := lists[0], lists[1], lists[2], lists[3]
	if len(others) > 0 {
		return fmt.Errorf("%s is not a table, so it cannot be backed up: drop it, if Berth did not make it", others[0])
	}
	script := func(statements []string) error {
		return add("", func(to io.Writer) error {
			_, err := io.WriteString(to, strings.Join(statements, ";\n"))
			return err
		})
	}
	if err := script(before); err != nil {
		return err
	}
	for _, table := range tables {
		err := add(table, func(to io.Writer) error {
			_, err := s.Conn().PgConn().CopyTo(ctx, to, "COPY "+identifier(table)+" TO STDOUT")
			return err
		})
		if err != nil {
			return fmt.Errorf("copy the table %s: %w", table, err)
		}
	}
	return script(after)
}

// maxScript is far more than any schema takes.
const maxScript = 1 << 20

// Load takes one of the parts that Dump gave.
func (p *Pool) Load(ctx context.Context, table string, body io.Reader) error {
	conn, err := p.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	if table != "" {
		_, err := conn.Conn().PgConn().CopyFrom(ctx, body, "COPY "+identifier(table)+" FROM STDIN")
		return err
	}
	script, err := io.ReadAll(io.LimitReader(body, maxScript))
	if err == nil {
		_, err = conn.Exec(ctx, string(script))
	}
	return err
}

// Databases lists those whose names begin with a prefix.
func (s *Server) Databases(ctx context.Context, prefix string) ([]string, error) {
	rows, _ := s.admin.Query(ctx, `SELECT datname::text FROM pg_database WHERE starts_with(datname, $1) ORDER BY 1`, prefix)
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return nil, fmt.Errorf("list the databases: %w", err)
	}
	return names, nil
}
