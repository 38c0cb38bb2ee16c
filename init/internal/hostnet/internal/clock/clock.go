// Package clock keeps the machine's clock: never before the build or the last saved time, and right when a
// time server answers.
package clock

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/beevik/ntp"
	"github.com/google/renameio/v2"

	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/retry"
)

const (
	pollInterval = 15 * time.Minute
	firstRetry   = 2 * time.Second
	lastRetry    = 64 * time.Second
	queryTimeout = 3 * time.Second
	// After a step of more than largeStep, which may be a server's mistake, the pauses start again from recheck and double.
	largeStep = time.Minute
	recheck   = 15 * time.Second
)

const fileFormat = 1

// saved is the file's content.
type saved struct {
	Format int       `json:"format"`
	Time   time.Time `json:"time"`
}

// Clock is what a Keeper sets.
type Clock interface {
	Now() time.Time
	// Adjust moves the clock. exact says that it is right afterwards.
	Adjust(by time.Duration, exact bool) error
}

// A Keeper looks after one Clock. Its methods may be called from any goroutine.
type Keeper struct {
	clock   Clock
	built   time.Time
	log     *slog.Logger
	changed chan struct{}
	synced  chan struct{}
	// Only Run uses refused, and pause, which is the time until the next poll.
	refused refusals
	pause   time.Duration

	mu      sync.Mutex
	servers []string
	file    string
	source  string
	failure error
}

// maxAge is in years. A clock that is later than that after the build has lost its battery too: firmware reads a
// year of 70 as 2070.
const maxAge = 15

// New sets a clock that cannot be right to the build time.
func New(clock Clock, built time.Time, log *slog.Logger) (*Keeper, error) {
	k := &Keeper{
		clock: clock, built: built, log: log,
		changed: make(chan struct{}, 1), synced: make(chan struct{}), refused: refusals{}, pause: pollInterval,
	}
	if now := clock.Now(); now.After(built.AddDate(maxAge, 0, 0)) {
		log.Warn("the clock is too far ahead to be right, and is set to the build time", "from", now, "to", built)
		return k, clock.Adjust(built.Sub(now), false)
	}
	return k, k.raise(built)
}

func (k *Keeper) raise(floor time.Time) error {
	now := k.clock.Now()
	if !now.Before(floor) {
		return nil
	}
	k.log.Warn("the clock is earlier than the build time or the last saved time; moving it forward", "from", now, "to", floor)
	return k.clock.Adjust(floor.Sub(now), false)
}

// Keep raises the clock to the time in file, unless a server has set it, and saves the time there from now on.
func (k *Keeper) Keep(file string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	var last saved
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &last)
	}
	if last.Format > fileFormat {
		return fmt.Errorf("%s has format %d and this Berth reads %d: boot the newer image", file, last.Format, fileFormat)
	}
	k.file = file
	switch {
	case err == nil && k.source == "":
		if err := k.raise(last.Time); err != nil {
			return err
		}
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		k.log.Warn("the saved time is unreadable, and is replaced", "error", err)
	}
	return k.save()
}

// Save writes the time to the file that Keep was given, if any.
func (k *Keeper) Save() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.save()
}

func (k *Keeper) save() error {
	if k.file == "" {
		return nil
	}
	dir := filepath.Dir(k.file)
	text, err := json.Marshal(saved{Format: fileFormat, Time: k.clock.Now().UTC()})
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err == nil {
		err = renameio.WriteFile(k.file, text, 0o600, renameio.WithTempDir(dir))
	}
	if err != nil {
		return fmt.Errorf("save the time: %w", err)
	}
	return nil
}

// Use names the servers to ask, in order. With none, nothing is asked.
func (k *Keeper) Use(servers []string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if slices.Equal(servers, k.servers) {
		return
	}
	k.servers, k.failure = servers, nil
	channel.Notify(k.changed)
}

// Synced is closed when a server has first set the clock.
func (k *Keeper) Synced() <-chan struct{} { return k.synced }

// Status returns the server that last set the clock, and why the last attempt failed, if it did.
func (k *Keeper) Status() (source string, failure error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.source, k.failure
}

// Run asks for the time and saves it until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	saves := time.NewTicker(time.Minute)
	defer saves.Stop()
	var next <-chan time.Time
	for delays := (retry.Policy{First: firstRetry, Max: lastRetry}).Backoff(); ; {
		select {
		case <-ctx.Done():
			return
		case <-saves.C:
			if err := k.Save(); err != nil {
				k.log.Warn("cannot save the current time to disk", "error", err)
			}
			continue
		case <-k.changed:
			delays.Reset()
		case <-next:
		}
		if k.poll(ctx) {
			delays.Reset()
			next = time.After(k.pause)
			k.pause = min(2*k.pause, pollInterval)
		} else {
			next = time.After(delays.NextBackOff())
		}
	}
}

// poll takes the time from the first server that gives one, and reports whether nothing is left to try again.
func (k *Keeper) poll(ctx context.Context) bool {
	k.mu.Lock()
	servers := k.servers
	k.mu.Unlock()
	var first error
	for _, server := range servers {
		err := k.sync(ctx, server)
		if err == nil {
			return true
		}
		if first == nil {
			first = fmt.Errorf("%s: %w", server, err)
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if slices.Equal(servers, k.servers) {
		k.failure = first
	}
	return first == nil
}

func (k *Keeper) sync(ctx context.Context, server string) error {
	ctx, cancel := context.WithTimeout(ctx, 2*queryTimeout)
	defer cancel()
	var peer string
	var kiss kissReader
	answer, err := ntp.QueryWithOptions(server, ntp.QueryOptions{
		Timeout:       queryTimeout,
		Extensions:    []ntp.Extension{&kiss},
		GetSystemTime: k.clock.Now,
		Dialer: func(_, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "udp", address)
			if err != nil {
				return nil, err
			}
			context.AfterFunc(ctx, func() { conn.Close() })
			peer = conn.RemoteAddr().String()
			return conn, k.refused.check(peer, time.Now())
		},
	})
	k.refused.note(peer, kiss.code, time.Now())
	if err := k.refused.check(peer, time.Now()); err != nil {
		return err
	}
	if _, isDNS := errors.AsType[*net.DNSError](err); isDNS {
		return errors.New("DNS gave no address for it")
	} else if _, isNetwork := errors.AsType[*net.OpError](err); isNetwork {
		return errors.New("it did not answer")
	} else if err == nil {
		err = answer.Validate()
	}
	if err != nil {
		return fmt.Errorf("its answer is not usable: %w", err)
	}
	// The saved time is no floor for a server, or one boot with a clock in the future would stick for good.
	if answer.Time.Before(k.built) {
		return fmt.Errorf("it says %s, which is before this image was built", answer.Time.UTC().Format(time.DateOnly))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.clock.Adjust(answer.ClockOffset, true); err != nil {
		return err
	}
	if answer.ClockOffset.Abs() > largeStep {
		k.pause = recheck
	}
	if k.source == "" {
		k.log.Info("the clock is set", "server", server, "by", answer.ClockOffset)
		close(k.synced)
	}
	k.source, k.failure = server, nil
	return nil
}
