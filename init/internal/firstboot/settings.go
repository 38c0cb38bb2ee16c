package firstboot

import (
	"maps"
	"reflect"

	"github.com/berth/berth/appliance/config"
)

// settings are a configuration as a JSON object. They have no struct, since it matters which keys are present.
type settings = map[string]any

// merge returns current with the changes that lead from before to after. A list is one value. Without deep, so is
// each top-level section.
func merge(current, before, after settings, deep bool) settings {
	merged := settings{}
	maps.Copy(merged, current)
	for key := range changedKeys(before, after) {
		next, written := after[key]
		section, isSection := current[key].(settings)
		oldSection, wasSection := before[key].(settings)
		nextSection, _ := next.(settings)
		switch {
		// A section that is written empty replaces the current one, which is how a seed takes an applied one back.
		case deep && isSection && (len(nextSection) > 0 || wasSection && !written):
			section = merge(section, oldSection, nextSection, true)
			if merged[key] = section; len(section) == 0 {
				delete(merged, key)
			}
		case written:
			merged[key] = next
		case isSection && !deep, unchanged(current[key], before[key]):
			delete(merged, key)
		}
	}
	return merged
}

func changedKeys(before, after settings) map[string]bool {
	changed := map[string]bool{}
	for key, old := range before {
		if next, has := after[key]; !has || !reflect.DeepEqual(old, next) {
			changed[key] = true
		}
	}
	for key := range after {
		if _, had := before[key]; !had {
			changed[key] = true
		}
	}
	return changed
}

// unchanged reports whether the daemon's file still has a value that it was handed. It moves passwords to its vault.
func unchanged(current, handed any) bool {
	section, isSection := current.(settings)
	if handedSection, was := handed.(settings); isSection && was {
		return maps.EqualFunc(section, handedSection, unchanged)
	}
	return current == config.InVault && handed != nil || reflect.DeepEqual(current, handed)
}

// withVaultPasswords returns handed, but for the passwords that current has in the vault, where they may have changed.
func withVaultPasswords(handed, current settings) settings {
	result := maps.Clone(handed)
	for key, value := range handed {
		currentSection, _ := current[key].(settings)
		if section, isSection := value.(settings); isSection {
			result[key] = withVaultPasswords(section, currentSection)
		} else if current[key] == config.InVault {
			result[key] = config.InVault
		}
	}
	return result
}
