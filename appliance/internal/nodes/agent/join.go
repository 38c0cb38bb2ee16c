//go:build linux

package agent

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

const (
	// guestLogin is where every bidder puts the program that gives a guest its workload tokens.
	guestLogin  = "/usr/local/bin/guest-login.sh"
	joinTimeout = 30 * time.Second
)

const (
	identityFile   = wire.DataDir + "/node.json"
	identityFormat = 1
)

// An identity is what makes a machine the same node after a reboot. Its key never leaves the machine.
type identity struct {
	Format int    `json:"format"`
	Seed   []byte `json:"seed"`
	// Ticket leads to the cluster's daemon.
	Ticket string `json:"ticket,omitempty"`
	// Place is nil until the machine has joined.
	Place *wire.Place `json:"place,omitempty"`
	// Own is true of a machine that joined by token.
	Own bool `json:"own,omitempty"`
	// Local is true of one that the daemon runs on its own machine.
	Local bool `json:"local,omitempty"`
}

func (id *identity) key() ed25519.PrivateKey { return ed25519.NewKeyFromSeed(id.Seed) }

// loadIdentity returns a new one if none is stored.
func loadIdentity() (*identity, error) {
	id := new(identity)
	switch text, err := os.ReadFile(identityFile); {
	case errors.Is(err, fs.ErrNotExist):
		id.Format, id.Seed = identityFormat, make([]byte, ed25519.SeedSize)
		rand.Read(id.Seed)
	case err != nil:
		return nil, fmt.Errorf("read the node's key: %w", err)
	case json.Unmarshal(text, id) != nil || id.Format > identityFormat || len(id.Seed) != ed25519.SeedSize:
		return nil, fmt.Errorf("%s is damaged or has a newer format: run the Berth that wrote it, or `berth node leave` and join again", identityFile)
	}
	return id, nil
}

func (id *identity) save() error {
	text, _ := json.Marshal(id) // nothing in it can fail
	return writeFile(identityFile, text)
}

// writeFile replaces a file that only root reads, in one step.
func writeFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

// pidFile names the process that holds the machine.
const pidFile = runDir + "/pid"

var errRunning = errors.New("this machine is running as a node already: stop that first, or run `berth node leave`")

// takeMachine makes the node's directories, and keeps every other agent out until unlock.
func takeMachine() (unlock func(), err error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("a node needs root: run this with sudo")
	}
	if err := errors.Join(os.MkdirAll(wire.DataDir, 0o711), os.MkdirAll(runDir, 0o711), os.MkdirAll(logDir, 0o700)); err != nil {
		return nil, fmt.Errorf("make the node's directories: %w", err)
	}
	lock := flock.New(runDir + "/lock")
	if free, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the node's directories: %w", err)
	} else if !free {
		return nil, errRunning
	}
	if err := writeFile(pidFile, []byte(strconv.Itoa(os.Getpid()))); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return func() { _, _ = os.Remove(pidFile), lock.Close() }, nil
}

// Join makes this machine a node with a token, and returns the node's name. Run does the rest.
func Join(ctx context.Context, token wire.Token, log *slog.Logger) (string, error) {
	unlock, err := takeMachine()
	if err != nil {
		return "", err
	}
	defer unlock()
	id, err := loadIdentity()
	if err != nil {
		return "", err
	}
	if id.Place != nil {
		return "", fmt.Errorf("this machine is the node %s already: `berth node run` starts it, and `berth node leave` frees it", id.Place.Node)
	}
	id.Ticket, id.Own = token.Ticket.String(), true
	d, err := connect(ctx, id, log)
	if err != nil {
		return "", err
	}
	defer d.link.Close()
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	err = d.join(ctx, id, log, func() (wire.Join, error) { return wire.Join{Secret: token.Secret[:]}, nil })
	if err != nil && !final(err) {
		return "", fmt.Errorf("%w; this machine must reach the host at one of %v by TCP or UDP, or its relay", err, token.Ticket.Addrs)
	} else if err != nil {
		return "", err
	}
	return id.Place.Node, nil
}

// join asks until it has a place or a final refusal. The key is stored first, so that an answer which is lost costs no token.
func (d *daemon) join(ctx context.Context, id *identity, log *slog.Logger, request func() (wire.Join, error)) error {
	if err := id.save(); err != nil {
		return fmt.Errorf("store the node's key: %w", err)
	}
	var last error
	for began := time.Now(); ctx.Err() == nil; sleep.For(ctx, time.Second/2) {
		join, err := request()
		var place wire.Place
		if err == nil {
			place, err = call[wire.Place](ctx, d, joinTimeout, wire.JoinPath, join)
		}
		switch {
		case err == nil:
			id.Place = &place
			return id.save()
		case final(err):
			return err
		case last == nil || ctx.Err() == nil:
			if time.Since(began) > joinTimeout {
				log.Warn("still trying to join", "err", err)
				began = time.Now()
			}
			last = err
		}
	}
	return cmp.Or(last, ctx.Err())
}

// reportAddress writes a rented guest's address for its bidder, unless the user data has.
func reportAddress() error {
	if fsutil.Exists(link.TicketFile) {
		return nil
	}
	if err := writeFile(link.TicketFile, []byte(wire.GuestAddress+"\n")); err != nil {
		return fmt.Errorf("report the guest's address: %w", err)
	}
	return nil
}

// rejoin opens the link of a machine that has joined before.
func rejoin(ctx context.Context, id *identity, log *slog.Logger) (*daemon, error) {
	if !id.Own {
		if err := reportAddress(); err != nil {
			return nil, err
		}
	}
	return connect(ctx, id, log)
}

// joinAsGuest tells the bidder that the guest is up, waits for the bundle, and joins with a workload token.
func joinAsGuest(ctx context.Context, id *identity, log *slog.Logger) (*daemon, error) {
	if _, err := os.Stat(guestLogin); err != nil {
		return nil, errors.New("this machine has joined no cluster: run `berth node join` with the line that `berth node token CLUSTER` prints")
	}
	if err := reportAddress(); err != nil {
		return nil, err
	}
	log.Info("waiting for the bundle")
	claim, err := readBundle(id)
	for ; errors.Is(err, os.ErrNotExist) && ctx.Err() == nil; claim, err = readBundle(id) {
		sleep.For(ctx, 200*time.Millisecond)
	}
	if err != nil {
		return nil, fmt.Errorf("read the bundle: %w", err)
	}
	d, err := connect(ctx, id, log)
	if err != nil {
		return nil, err
	}
	join, gotAt := wire.Join{Cluster: claim.Cluster, Node: claim.Node}, time.Time{}
	err = d.join(ctx, id, log, func() (wire.Join, error) {
		if time.Since(gotAt) > time.Minute {
			token, err := exec.CommandContext(ctx, guestLogin, "token", claim.Audience).Output()
			if err != nil {
				return join, fmt.Errorf("get a workload token: %w", err)
			}
			join.WorkloadToken, gotAt = strings.TrimSpace(string(token)), time.Now()
		}
		return join, nil
	})
	if err == nil {
		err = unix.Sethostname([]byte(claim.Node))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("join: %w", err), d.link.Close())
	}
	return d, nil
}

// readBundle returns the claim, and gives the identity its ticket.
func readBundle(id *identity) (claim wire.Claim, err error) {
	env, errEnv := os.ReadFile(filepath.Join(wire.BundleDir, wire.EnvFile))
	text, errClaim := os.ReadFile(filepath.Join(wire.BundleDir, wire.ClaimFile))
	if err := errors.Join(errEnv, errClaim); err != nil {
		return claim, err
	}
	for line := range strings.Lines(string(env)) {
		if ticket, ok := strings.CutPrefix(line, "APISERVER_TICKET="); ok {
			id.Ticket = strings.TrimSpace(ticket)
		}
	}
	err = json.Unmarshal(text, &claim)
	return claim, err
}
