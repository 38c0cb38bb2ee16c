//go:build linux

package boot

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/berth/berth/init/internal/firstboot"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/internal/fsutil"
)

// trusted returns the configuration whose keys must sign a changed seed, or nil if any seed may apply. After an error
// no seed may be read: the TPM has given out the data's key, and nothing says who the operator is.
func (m *machine) trusted() (*firstboot.Data, error) {
	const wayOut = "no seed is trusted and SSH stays shut: repair the encrypted data with its recovery key on another machine, or flash the disk again"
	if !m.store.Unsealed() {
		return nil, nil
	}
	if !m.store.Mounted() {
		return nil, errors.New(wayOut)
	}
	last, err := firstboot.LastGood(paths.Machine)
	if errors.Is(err, fs.ErrNotExist) && !fsutil.Exists(paths.HostKey) && !fsutil.Exists(paths.State) {
		return nil, nil // the first boot lost power before it stored anything
	} else if err != nil {
		return nil, fmt.Errorf("%w; %s", err, wayOut)
	}
	return last, nil
}

func (m *machine) remindOfRecoveryKey() {
	if m.store.NeedsRecoveryKey() {
		m.report(topicRecovery, "The encrypted data has no recovery key, and would be lost with the TPM. Run `system recovery-key`.")
	}
}

// recoveryKey and unlock are called with m.disks held.
func (m *machine) recoveryKey(replace bool) (string, error) {
	key, err := m.store.NewRecoveryKey(replace)
	if err != nil {
		return "", err
	}
	m.log.Info("a recovery key was made")
	m.report(topicRecovery, "")
	return key, nil
}

func (m *machine) unlock(recoveryKey string) (string, error) {
	if err := m.store.Unlock(recoveryKey); err != nil {
		return "", err
	}
	m.stop(way{reason: "system unlock", reboot: true})
	return "The data's key is sealed to the TPM again. The machine restarts, with its own SSH host key.", nil
}
