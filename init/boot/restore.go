//go:build linux

package boot

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/reaper"
)

const (
	restorePause = 30 * time.Second
	identityFile = paths.Run + "/identity"
	ageMagic     = "age-encryption.org/"
)

var errNeedsIdentity = errors.New("it is encrypted: send its age key with `ssh berth@HOST system restore < KEY-FILE`")

// An identityOffer is an age key that came over SSH.
type identityOffer struct {
	key    string
	answer chan error
}

// hasAppliance is false while a restore is unfinished.
func hasAppliance() bool {
	var stamp struct{ Restoring string }
	text, err := os.ReadFile(paths.Stamp)
	return err == nil && (json.Unmarshal(text, &stamp) != nil || stamp.Restoring == "")
}

// restoreFirst returns once the backup that a seed names is in the state directory. A daemon that started before would make new keys.
// The boot partition remembers the backup, so that `system reset` does not bring it back.
func (m *machine) restoreFirst(ctx context.Context, from string) error {
	sum, done := fmt.Sprintf("%x", sha256.Sum256([]byte(from))), false
	if from == "" || hasAppliance() {
		return nil
	}
	if err := m.updater.WithESP(func(dir esp.Dir) error { done = dir.Restored(sum); return nil }); err != nil {
		return err
	} else if done {
		m.board.update(func(f *facts) {
			f.warnings = append([]string{"restore is ignored: this machine has restored that backup before"}, f.warnings...)
		})
		return nil
	}
	for offer, next := (identityOffer{}), time.Now(); !hasAppliance(); {
		if from != config.RestoreOverSSH && (offer.answer != nil || time.Now().After(next)) {
			m.board.setState("Restoring the backup")
			err := m.restoreFrom(ctx, from, offer.key)
			if offer.answer != nil {
				offer.answer <- err
			}
			if offer, next = (identityOffer{}), time.Now().Add(restorePause); err != nil && ctx.Err() == nil {
				m.report(topicRestore, sentence(fmt.Errorf("the backup is not restored: %w", err)))
			}
			continue
		}
		m.board.setState("Waiting for the backup")
		select {
		case offer = <-m.identities:
			if from == config.RestoreOverSSH {
				offer.answer <- errors.New("the seed names no URL: decrypt the backup on your computer, and pipe it into `appliance restore --from -`")
			}
		case <-time.After(time.Second):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	m.report(topicRestore, "")
	m.board.update(func(f *facts) {
		f.warnings = append([]string{"the backup is restored: revoke again whatever was revoked after it"}, f.warnings...)
	})
	return m.updater.WithESP(func(dir esp.Dir) error { return dir.NoteRestored(sum) })
}

// restoreFrom fetches the backup itself, since the URL may carry a signature, which must not be on a command line.
func (m *machine) restoreFrom(ctx context.Context, from, identity string) error {
	wait, cancel := context.WithTimeout(ctx, fetchTime)
	defer cancel()
	if err := m.net.WaitOnline(wait); err != nil {
		return err
	}
	body, err := config.Open(ctx, from)
	if err != nil {
		return err
	}
	defer body.Close()
	file, args := bufio.NewReader(body), []string{paths.Berth, "appliance", "restore", "--from", "-"}
	if head, _ := file.Peek(len(ageMagic)); string(head) == ageMagic && identity == "" {
		return errNeedsIdentity
	} else if identity != "" {
		defer os.Remove(identityFile)
		if err := os.WriteFile(identityFile, []byte(identity), 0o600); err != nil {
			return err
		}
		args = append(args, "--identity", identityFile)
	}
	return m.runWithInput(ctx, args, file)
}

// runWithInput returns a program's last line as its error.
func (m *machine) runWithInput(ctx context.Context, args []string, input io.Reader) error {
	stdin, feed, errIn := os.Pipe()
	said, stdout, errOut := os.Pipe()
	defer feed.Close() // each may be nil
	defer said.Close()
	if err := errors.Join(errIn, errOut); err != nil {
		return err
	}
	child, err := m.reaper.Start(reaper.Command{Args: args, Env: environment(), Files: [3]*os.File{stdin, stdout, stdout}})
	if _, _ = stdin.Close(), stdout.Close(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { child.Signal(unix.SIGTERM) })()
	go func() {
		_, _ = io.Copy(feed, input) // the program notices a file that is cut
		feed.Close()
	}()
	output, _ := io.ReadAll(said) // the exit code tells
	if child.Wait() == 0 {
		return nil
	}
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	return errors.New(strings.TrimPrefix(lines[len(lines)-1], "berth: "))
}

// offerIdentity returns when the restore that it lets begin has ended.
func (m *machine) offerIdentity(ctx context.Context, key string) (string, error) {
	offer := identityOffer{key, make(chan error, 1)}
	select {
	case m.identities <- offer:
	case <-time.After(fetchTime / 6):
		return "", errors.New("this machine is not waiting for a backup's key: `system status` says what it is doing")
	}
	select {
	case err := <-offer.answer:
		return "The backup is restored, and the daemon starts. Revoke again whatever was revoked after the backup.", err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}
