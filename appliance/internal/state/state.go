// Package state knows the layout of a state directory, its format and its lock. It builds everywhere.
package state

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

// The directories that are used unless a flag or the environment names others.
const (
	DefaultDir   = "/var/lib/berth"
	DefaultCache = "/var/cache/berth"
)

const format = 1

// Dir is the absolute path of a state directory.
type Dir string

func (d Dir) path(name string) string { return filepath.Join(string(d), name) }

// AdminKubeconfig is the path of the kubeconfig with every right on the control API.
func (d Dir) AdminKubeconfig() string { return d.path("admin.kubeconfig") }

// MonitorCertificate is the path of a certificate and key that may read the metrics and health endpoints.
func (d Dir) MonitorCertificate() string { return d.path("monitor.pem") }

// ControlCA is the path of the control API's authority, with its key.
func (d Dir) ControlCA() string { return d.path("control-ca.pem") }

// ControlCACertificate is the path of that authority without its key.
func (d Dir) ControlCACertificate() string { return d.path("control-ca.crt") }

// Config is the path of the configuration that was last in force.
func (d Dir) Config() string { return d.path("config.json") }

// VaultKey is the default path of the built-in vault's key.
func (d Dir) VaultKey() string { return d.path("vault.key") }

// Postgres is the embedded server's directory.
func (d Dir) Postgres() string { return d.path("postgres") }

// Clusters holds a directory for each cluster, named by its instance id.
func (d Dir) Clusters() string { return d.path("clusters") }

// Images has the archives that an instance has loaded.
func (d Dir) Images(instance string) string { return filepath.Join(d.Clusters(), instance, "images") }

// Revision is the path of the file with the newest revision of an instance's store.
func (d Dir) Revision(instance string) string {
	return filepath.Join(d.Clusters(), instance, "store.revision")
}

// DailyBackups has a directory for each cluster, named by its first instance.
func (d Dir) DailyBackups() string { return d.path("daily") }

// LastBackup is the path of an empty file, whose time is that of the last `appliance backup`.
func (d Dir) LastBackup() string { return d.path("last-backup") }

// Guests holds a directory for each guest.
func (d Dir) Guests() string { return d.path("guests") }

// LocalNodes has the files of the nodes that run on the host.
func (d Dir) LocalNodes() string { return d.path("local-nodes") }

// Volumes is where the clusters' volumes are, unless the configuration names another place.
func (d Dir) Volumes() string { return d.path("volumes") }

// StampFile is the path of the Stamp.
func (d Dir) StampFile() string { return d.path("berth.json") }

// Stamp says whose a state directory is, and in which format.
type Stamp struct {
	Format    int    `json:"format"`
	Appliance string `json:"appliance"`
	// Group is the one whose databases have the appliance's clusters, or empty.
	Group string `json:"group,omitempty"`
	// Provisioned is set once the databases exist. From then on a missing one is an error, never made anew.
	Provisioned bool `json:"provisioned"`
	// Restoring is set until a restore of the appliance has finished.
	Restoring Restoring `json:"restoring,omitempty"`
}

// Restoring says what an unfinished restore has written to.
type Restoring string

// Until a restore has found that the databases are gone, it does not touch them.
const (
	RestoringFiles     Restoring = "files"
	RestoringDatabases Restoring = "databases"
)

// Valid reports whether the stamp names an appliance.
func (s Stamp) Valid() bool { return regexp.MustCompile(`^[0-9a-f]{8}$`).MatchString(s.Appliance) }

// Database is the name of the appliance's main database, with which those of its others begin.
func (s Stamp) Database() string { return "berth_" + s.Appliance }

// NewStamp returns the stamp of a new appliance.
func NewStamp(appliance string) Stamp { return Stamp{Format: format, Appliance: appliance} }

// Stamp reads the directory's stamp. A directory that was never used gives fs.ErrNotExist.
func (d Dir) Stamp() (Stamp, error) {
	var stamp Stamp
	text, err := os.ReadFile(d.StampFile())
	if err != nil {
		return stamp, err
	}
	err = json.Unmarshal(text, &stamp)
	if stamp.Format > format {
		return stamp, fmt.Errorf("%s has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", d, stamp.Format, format)
	}
	if err != nil || !stamp.Valid() {
		return stamp, fmt.Errorf("%s is damaged: restore it from a backup", d.StampFile())
	}
	return stamp, nil
}

// Check is like Stamp, but also refuses a directory that cannot hold the state.
func (d Dir) Check() (Stamp, error) {
	stamp, err := d.Stamp()
	switch {
	case strings.HasPrefix(string(d), "/usr/"):
		// A confined process has the host's /usr mounted over that path, which would hide its own directories.
		err = fmt.Errorf("a cluster's processes cannot reach a state directory under /usr: name another with --state-dir, such as %s", DefaultDir)
	case errors.Is(err, syscall.ENOTDIR):
		err = fmt.Errorf("%s is not a directory: name one with --state-dir", d)
	}
	return stamp, err
}

// Lock makes the directory if it is missing, and takes it for this process until unlock, an exec or the process's end.
func (d Dir) Lock(ctx context.Context) (unlock func() error, err error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, fmt.Errorf("make the state directory: %w; name another with --state-dir", err)
	}
	// InUse holds the lock for a moment.
	waiting, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	lock := flock.New(d.path("lock"))
	switch _, err := lock.TryLockContext(waiting, 20*time.Millisecond); {
	case errors.Is(err, context.DeadlineExceeded):
		pid, _ := os.ReadFile(lock.Path())
		return nil, fmt.Errorf("another daemon (process %.10s) is already running on %s: stop it, or name another directory with --state-dir", pid, d)
	case err != nil:
		return nil, fmt.Errorf("lock the state directory: %w", err)
	}
	// The id is only for the message above, and a full disk must not stop a start.
	_ = os.WriteFile(lock.Path(), []byte(strconv.Itoa(os.Getpid())), 0o600)
	return lock.Close, nil
}

// InUse reports whether a daemon holds the directory.
func (d Dir) InUse() (bool, error) {
	lock := flock.New(d.path("lock"), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	free, err := lock.TryRLock()
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && !free, err
}
