//go:build linux

package postgres

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/durable"
)

const (
	upgradeArgument = "--postgres-upgrade"
	// checksumsByDefault is the first major version whose initdb turns page checksums on.
	checksumsByDefault = 18
)

// An Upgrade converts an embedded server's data to a later major version, with pg_upgrade. The server must not be running.
type Upgrade struct {
	// Dir is that of Embedded.
	Dir string
	// Programs is the bin directory of the version Major, and OldPrograms that of the version that wrote the data.
	Programs, OldPrograms string
	Major                 int
	// OldTree holds all the files of the old version. Libraries, if set, is LD_LIBRARY_PATH for both versions.
	OldTree, Libraries string
}

// Args returns the arguments with which a program that calls RunHelper does the upgrade.
func (u Upgrade) Args() []string {
	text, _ := json.Marshal(u) // it has only strings and a number
	return []string{upgradeArgument, string(text)}
}

func runUpgrade(argument string) error {
	var u Upgrade
	if err := json.Unmarshal([]byte(argument), &u); err != nil {
		return fmt.Errorf("read the upgrade's settings: %w", err)
	}
	return u.Run(context.Background())
}

// Run converts a copy, and exchanges the two in one step. Whatever ends it, the data is whole in one version.
func (u Upgrade) Run(ctx context.Context) (err error) {
	var owner unix.Stat_t
	if err := unix.Stat(home(u.Dir), &owner); err != nil {
		return fmt.Errorf("find PostgreSQL's data: %w", err)
	}
	groups, err := process.RootGroup()
	if err != nil {
		return err
	}
	e := &embedded{Embedded: Embedded{
		Programs: u.Programs, Major: u.Major, Dir: u.Dir, Sockets: filepath.Join(u.Dir, "upgrade-sockets"),
		User: int(owner.Uid), Group: groups.Child("berth-upgrade-" + rand.Text()),
	}}
	data, other := dataDir(u.Dir), unfinishedDir(u.Dir)
	defer func() { err = errors.Join(err, e.Group.Remove(), os.RemoveAll(other), os.RemoveAll(e.Sockets)) }()
	if err := errors.Join(e.prepare(), e.Group.Limit(e.limits()), clearLocks(data, e.Sockets), os.RemoveAll(other)); err != nil {
		return err
	}
	if err := e.runHelper(ctx, helperOrders{Data: filepath.Base(other), Upgrade: &u}, process.Mount{Source: u.OldTree}); err != nil {
		return err
	}
	if err := unix.Renameat2(unix.AT_FDCWD, other, unix.AT_FDCWD, data, unix.RENAME_EXCHANGE); err != nil {
		return fmt.Errorf("move the converted data into place: %w", err)
	}
	return durable.SyncDir(home(u.Dir))
}

// convert is the confined helper's part.
func convert(orders helperOrders) error {
	u, old := orders.Upgrade, filepath.Join(seenHome, filepath.Base(dataDir("")))
	run := func(dir, program string, args ...string) ([]byte, error) {
		cmd := exec.Command(filepath.Join(dir, program), args...)
		cmd.Dir, cmd.Env = seenSockets, append(os.Environ(), "PGPASSWORD="+orders.Password, "LD_LIBRARY_PATH="+u.Libraries)
		output, err := cmd.CombinedOutput()
		if err != nil {
			// Its last lines name the cause, and the caller shows only one.
			os.Stderr.Write(output)
			return nil, fmt.Errorf("%s: %w: %s", program, err, strings.Join(strings.Fields(string(output[max(0, len(output)-200):])), " "))
		}
		return output, nil
	}
	// pg_upgrade refuses data whose server did not shut down. This recovers it, and ends at once.
	if _, err := run(u.OldPrograms, "postgres", "--single", "-D", old, "postgres"); err != nil {
		return err
	}
	control, err := run(u.OldPrograms, "pg_controldata", old)
	if err != nil {
		return err
	}
	const passwordFile = "/tmp/password"
	if err := os.WriteFile(passwordFile, []byte(orders.Password), 0o600); err != nil {
		return err
	}
	initdb := []string{"--pgdata", orders.Data, "--username", superuser, "--auth", "password", "--pwfile", passwordFile, "--locale", "C", "--encoding", "UTF8"}
	// Both directories must agree on checksums.
	if !regexp.MustCompile(`checksum version:\s+0\n`).Match(control) {
		initdb = append(initdb, "--data-checksums")
	} else if u.Major >= checksumsByDefault {
		initdb = append(initdb, "--no-data-checksums")
	}
	if _, err := run(u.Programs, "initdb", initdb...); err != nil {
		return err
	}
	_, err = run(u.Programs, "pg_upgrade", "--old-bindir", u.OldPrograms, "--new-bindir", u.Programs, "--old-datadir", old, "--new-datadir", orders.Data,
		"--username", superuser, "--socketdir", seenSockets, "--jobs", strconv.Itoa(min(runtime.NumCPU(), 8)))
	return err
}
