package api

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"strings"
	"unicode"
)

// The limits of a contract's secrets.
const (
	MaxSecretFiles = 64
	MaxSecretBytes = 256 << 10
)

// CheckContractName returns an error unless name can be a contract's.
func CheckContractName(name string) error {
	if ok, _ := regexp.MatchString(`^[a-z0-9]([-a-z0-9]{0,126}[a-z0-9])?$`, name); !ok {
		return fmt.Errorf("%.80q is not a VM's name: use 1 to 128 lowercase letters, digits and dashes, with a letter or digit at each end", name)
	}
	return nil
}

// ContractSecrets are the files that a guest fetches with its workload token.
//
// +kubebuilder:object:generate=false
type ContractSecrets struct {
	Files []SecretFile `json:"files"`
}

// Check returns an error unless a guest can be given the files.
func (s ContractSecrets) Check() error {
	size, seen, private := 0, map[string]bool{}, regexp.MustCompile(`^0?[0246]00$`)
	for _, file := range s.Files {
		if !path.IsAbs(file.Path) || path.Clean(file.Path) != file.Path || file.Path == "/" || len(file.Path) > 1024 || strings.ContainsFunc(file.Path, unicode.IsControl) {
			return fmt.Errorf("%.80q is not a file's absolute path: write it like /etc/app/token", file.Path)
		}
		if !private.MatchString(cmp.Or(file.Mode, "0600")) {
			return fmt.Errorf("the mode of %s must be octal and within 0600", file.Path)
		}
		if seen[file.Path] {
			return fmt.Errorf("two secrets have the path %s", file.Path)
		}
		size, seen[file.Path] = size+len(file.Value), true
	}
	if len(s.Files) > MaxSecretFiles || size > MaxSecretBytes {
		return fmt.Errorf("a VM has at most %d secrets, of %d bytes in all", MaxSecretFiles, MaxSecretBytes)
	}
	return nil
}

// SSHKey is one half of the key that Berth keeps for a contract's guest.
//
// +kubebuilder:object:generate=false
type SSHKey struct {
	Public  string `json:"public,omitempty"`
	Private string `json:"private,omitempty"`
}

// Vouch says that an app's account trusts a DID.
//
// +kubebuilder:object:generate=false
type Vouch struct {
	// App is a namespace and a name.
	App     string `json:"app"`
	Account string `json:"account"`
	Subject string `json:"subject"`
	// Listed is true if the app's spec names the subject, and so vouches for it at each start.
	Listed bool `json:"listed,omitempty"`
}

// VouchList is a list of vouches.
//
// +kubebuilder:object:generate=false
type VouchList struct {
	Items []Vouch `json:"items"`
}

// EndedGuests is the answer to a request to end all guests.
//
// +kubebuilder:object:generate=false
type EndedGuests struct {
	Count int `json:"count"`
}

// Summary says in one line what a bidder offers and has sold.
func (b *MarketBidder) Summary() string {
	s := b.Status
	line := string(cmp.Or(s.Phase, AppPending))
	if s.Free != nil && s.Phase != AppPending {
		line += fmt.Sprintf(", %d guests, %d of %d CPUs and %d of %d MiB free", len(s.Guests), s.Free.CPUs, s.Capacity.CPUs, s.Free.MemoryMiB, s.Capacity.MemoryMiB)
	}
	if s.Phase == AppReady {
		line += ", offered as " + s.DID
	}
	if s.Message != "" {
		line += ": " + s.Message
	}
	return line
}
