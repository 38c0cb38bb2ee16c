package firstboot

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
)

// sumFile is the first release's record: the checksum of the whole configuration that it handed over, with its defaults.
// That release replaces the daemon's configuration if the seed gives another sum, so the file is kept right for a rollback.
const sumFile = "handed.sha256"

// asFirstRelease returns the whole configuration that the first release makes of a seed's settings. complete is false
// if they have a key that it does not know.
func asFirstRelease(written json.RawMessage) (whole json.RawMessage, complete bool) {
	var cfg firstConfig
	_ = json.Unmarshal([]byte(firstDefaults), &cfg) // it is a constant
	decoder := json.NewDecoder(bytes.NewReader(written))
	decoder.DisallowUnknownFields()
	complete = decoder.Decode(&cfg) == nil
	for i := range cfg.Backups {
		cfg.Backups[i].Keep = cmp.Or(cfg.Backups[i].Keep, 7)
	}
	if bao := &cfg.Vault.OpenBao; bao.Address != "" {
		bao.Mount = cmp.Or(bao.Mount, "secret")
	}
	whole, _ = json.MarshalIndent(cfg, "", "  ") // it came from JSON
	return whole, complete
}

func firstReleaseSum(written json.RawMessage) string {
	whole, _ := asFirstRelease(written)
	return fmt.Sprintf("%x\n", sha256.Sum256(whole))
}

// handedByFirstRelease returns the settings of the seed that has a sum, or nil if neither the present seed nor the
// last good one has it.
func handedByFirstRelease(dir, sum string, seed *Data) settings {
	if firstReleaseSum(seed.Settings) == sum {
		return decode(seed.Settings)
	}
	last, err := LastGood(dir)
	if err != nil || firstReleaseSum(last.Settings) != sum {
		return nil
	}
	before, _ := asFirstRelease(last.Settings)
	after, _ := asFirstRelease(seed.Settings)
	return revert(decode(seed.Settings), decode(before), decode(after))
}

// revert returns a seed's settings as they were before the changes between two whole configurations.
func revert(written, before, after settings) settings {
	reverted := settings{}
	maps.Copy(reverted, written)
	for key := range changedKeys(before, after) {
		old, had := before[key]
		oldSection, wasSection := old.(settings)
		nextSection, isSection := after[key].(settings)
		switch section, _ := written[key].(settings); {
		case wasSection && isSection:
			reverted[key] = revert(section, oldSection, nextSection)
		case had:
			reverted[key] = old
		default:
			delete(reverted, key)
		}
	}
	return reverted
}

// withoutFirstDefaults drops the defaults that the first release stored, if nothing was applied since it was handed
// those settings. In an applied configuration they cannot be told from choices, so they stay.
func withoutFirstDefaults(current, handed settings) settings {
	written, _ := json.Marshal(handed) // it came from JSON
	if whole, _ := asFirstRelease(written); unchanged(current, decode(whole)) {
		return withVaultPasswords(handed, current)
	}
	return current
}

// decode is for JSON that this package has made.
func decode(text json.RawMessage) (s settings) {
	_ = json.Unmarshal(text, &s)
	return s
}
