//go:build linux

package boot

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/control"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/sshd"
	"github.com/berth/berth/internal/tcpmss"
)

func environment() []string { return []string{"PATH=/usr/bin:/usr/sbin", "HOME=/tmp"} }

// serveCommands opens the control socket and SSH.
func (m *machine) serveCommands(cfg *config.Config) error {
	if m.updateKeys = cfg.UpdateKeys; len(m.updateKeys) == 0 {
		m.updateKeys = cfg.SSHAuthorizedKeys
	}
	if err := os.Mkdir(paths.Run, 0o700); err != nil {
		return err
	}
	socket, err := net.Listen("unix", paths.Socket)
	if err != nil {
		return err
	}
	go control.Serve(socket, func(ctx context.Context, request control.Request, progress control.Progress) (text string, err error) {
		err = m.safely(func() (err error) {
			text, err = m.handle(ctx, request, progress)
			return err
		})
		return text, err
	})

	key, err := sshd.HostKey(paths.HostKey)
	if err != nil {
		// The clusters can run all the same, and the operator needs a way in to mend it.
		m.report(topicStart, sentence(fmt.Errorf("%w; a temporary key is in use", err)))
		if key, err = sshd.HostKey(paths.Run + "/host-key"); err != nil {
			return err
		}
	}
	// No client may see a key that a power cut could take back.
	unix.Sync()
	listener, err := tcpmss.Listen(":22")
	if err != nil {
		return err
	}
	m.ssh, err = sshd.Serve(listener, sshd.Options{
		HostKey: key, AuthorizedKeys: cfg.SSHAuthorizedKeys,
		Program: paths.Berth, Env: environment(), Refuse: refuse,
		Reaper: m.reaper, Log: m.log,
	})
	if err != nil {
		return err
	}
	m.log.Info("SSH is up", "keys", len(cfg.SSHAuthorizedKeys), "uptime", uptime())
	m.board.update(func(f *facts) {
		f.fingerprint, f.keys = ssh.FingerprintSHA256(key.PublicKey()), len(cfg.SSHAuthorizedKeys)
	})
	if len(cfg.SSHAuthorizedKeys) == 0 {
		m.report(topicLogin, "Nobody can log in, because no SSH key is configured. Add ssh_authorized_keys to the user-data, and restart the machine.")
	}
	return nil
}

// refuse keeps SSH to the command line, and away from the binary's other roles.
func refuse(args []string) error {
	switch {
	case args[0] == "serve":
		return errors.New("this machine runs the daemon itself: use `system restart-daemon`")
	case strings.HasPrefix(args[0], "-") && !slices.Contains([]string{"-h", "--help", "--version"}, args[0]):
		return errors.New("put the command first, and its flags after it")
	}
	return nil
}

func (m *machine) handle(ctx context.Context, request control.Request, progress control.Progress) (string, error) {
	switch request.Action {
	case control.Status:
		return strings.TrimSpace(m.view().String()), nil
	case control.Reset:
		return m.reset(request.Target)
	case control.Install:
		device, err := m.install(ctx, config.Disk{Device: request.Target, Wipe: request.Force}, progress)
		return "Berth is on " + device + ". Run `system poweroff`, remove the stick and start the machine. It will have new keys and no data.", err
	case control.Update, control.Rollback:
		return m.move(ctx, request, progress)
	case control.Restore:
		return m.offerIdentity(ctx, request.Target)
	case control.RestartDaemon:
		daemon := m.daemon.Load()
		if daemon == nil {
			return "", errors.New("the daemon was not started: `system status` says why")
		}
		daemon.Restart(request.Force)
		return "The daemon is restarting.", nil
	}

	// The other actions have nothing to check before they take the lock.
	if !m.disks.TryLock() {
		return "", errBusy
	}
	defer m.disks.Unlock()
	switch request.Action {
	case control.Reboot:
		m.stop(way{reason: "system reboot", reboot: true})
		return "The machine is restarting.", nil
	case control.PowerOff:
		m.stop(way{reason: "system poweroff"})
		return "The machine is turning off.", nil
	case control.RecoveryKey:
		return m.recoveryKey(request.Force)
	case control.Unlock:
		return m.unlock(request.Target)
	case control.Mirror:
		return m.addMirrorDisk(config.Disk{Device: request.Target, Wipe: request.Force})
	case control.AcceptOutdated:
		return m.acceptOutdated()
	}
	return "", fmt.Errorf("PID 1 does not know the action %q", request.Action)
}

var (
	errBusy   = errors.New("an installation, an update or a shutdown is under way: try again when it has ended")
	errNoData = errors.New("this needs the data partition: `system status` says why there is none")
)

// reset marks the data as given up before it answers, so that the next boot finishes the work after a power cut.
func (m *machine) reset(typed string) (string, error) {
	if name := m.board.read().hostname; typed != name {
		return "", fmt.Errorf("%.80q is not this machine's name, which is %s: nothing was erased", typed, name)
	}
	if !m.disks.TryLock() {
		return "", errBusy
	}
	defer m.disks.Unlock()
	devices, err := m.store.Reset()
	if err != nil {
		return "", err
	}
	m.stop(way{reason: "system reset", reboot: true, last: func() (err error) {
		for _, device := range devices {
			err = errors.Join(err, disk.Scrub(device))
		}
		return err
	}})
	if len(devices) == 0 {
		return "No data partition is connected, so nothing was erased. The machine restarts as at a first boot.", nil
	}
	return devices[0] + " is being erased. The machine then restarts, with a new SSH host key.", nil
}
