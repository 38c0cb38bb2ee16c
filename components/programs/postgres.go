package programs

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	oldestPostgres = 14
	// fetchedPostgres is what conda-forge is asked for when no data says otherwise.
	fetchedPostgres = 17
	// completeFile marks a finished fetch. A conda prefix cannot be renamed into place.
	completeFile = "complete"
)

// Postgres is where PostgreSQL comes from.
type Postgres struct {
	Cache Cache
	// Path is the directory that the configuration names, if any.
	Path string
	// Major is the version that existing data needs, or zero.
	Major int
}

// Installation is a directory of PostgreSQL's programs.
type Installation struct {
	Dir   string
	Major int
}

// Find returns an installation without using the network. If none has the wanted major version it returns
// another, so that the caller can name both.
func (p Postgres) Find(ctx context.Context) (Installation, error) {
	if p.Path != "" {
		found, err := inspectPostgres(ctx, p.Path)
		if err != nil {
			return found, fmt.Errorf("postgres.path names %s, but %w; name PostgreSQL's bin directory, or remove the setting", p.Path, err)
		}
		return found, nil
	}
	var best Installation
	for _, source := range p.sources() {
		var newest Installation
		for _, dir := range source {
			found, err := inspectPostgres(ctx, dir)
			if err == nil && found.Major == p.Major {
				return found, nil
			} else if err == nil && found.Major > newest.Major {
				newest = found
			}
		}
		best = cmp.Or(best, newest)
	}
	if best.Dir == "" {
		return best, fmt.Errorf("PostgreSQL %d or later is %w: run `apt-get install postgresql`, or name its bin directory in postgres.path", oldestPostgres, ErrMissing)
	}
	return best, nil
}

// sources lists the cache's directories, then the host's.
func (p Postgres) sources() [2][]string {
	var cached, host []string
	// An unreadable directory holds nothing that Berth could run.
	entries, _ := os.ReadDir(filepath.Join(string(p.Cache), "postgresql"))
	for _, entry := range entries {
		prefix := filepath.Join(string(p.Cache), "postgresql", entry.Name())
		if _, err := os.Stat(filepath.Join(prefix, completeFile)); err == nil {
			cached = append(cached, filepath.Join(prefix, "bin"))
		}
	}
	for _, pattern := range []string{"/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin"} {
		matches, _ := filepath.Glob(pattern)
		host = append(host, matches...)
	}
	if path, err := exec.LookPath("pg_ctl"); err == nil {
		host = append(host, filepath.Dir(path))
	}
	return [2][]string{cached, host}
}

func inspectPostgres(ctx context.Context, dir string) (Installation, error) {
	if err := checkPrograms(dir, "initdb", "pg_ctl", "postgres"); err != nil {
		return Installation{}, err
	}
	program, err := filepath.EvalSymlinks(filepath.Join(dir, "postgres"))
	if err != nil {
		return Installation{}, err
	}
	found := Installation{Dir: filepath.Dir(program)}
	if filepath.Base(found.Dir) != "bin" {
		return Installation{}, fmt.Errorf("%s is not in a directory named bin", program)
	}
	output, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return Installation{}, fmt.Errorf("%s does not run: %w", program, err)
	}
	if _, err := fmt.Sscanf(string(output), "postgres (PostgreSQL) %d", &found.Major); err != nil || found.Major < oldestPostgres {
		return Installation{}, fmt.Errorf("%q is not PostgreSQL %d or later", strings.TrimSpace(string(output)), oldestPostgres)
	}
	return found, nil
}

// Install is like Find, but fetches PostgreSQL if the machine has none.
func (p Postgres) Install(ctx context.Context, report Progress) (Installation, error) {
	find := func() (Installation, error) { return p.Find(ctx) }
	return findOrFetch(ctx, p.Cache, find, func(scratch string, missing error) error {
		major := strconv.Itoa(cmp.Or(p.Major, fetchedPostgres))
		prefix := filepath.Join(string(p.Cache), "postgresql", major)
		if err := os.RemoveAll(prefix); err != nil {
			return fmt.Errorf("remove an unfinished fetch: %w", err)
		}
		if err := conda(ctx, scratch, prefix, "PostgreSQL "+major+" from conda-forge", report, "postgresql="+major); err != nil {
			return fmt.Errorf("%w (conda-forge: %w)", missing, err)
		}
		if err := os.WriteFile(filepath.Join(prefix, completeFile), nil, 0o644); err != nil {
			return fmt.Errorf("put PostgreSQL into the cache: %w", err)
		}
		return nil
	})
}
