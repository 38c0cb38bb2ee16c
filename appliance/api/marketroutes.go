package api

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"strings"
	"time"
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
	// Handle is the subject's, if it has one that leads back to it.
	Handle string `json:"handle,omitempty"`
	// Former is the account that the handle meant to this app until now. Its vouch stays.
	Former string `json:"former,omitempty"`
	// Listed is true if the app's spec names the subject, and so vouches for it at each start.
	Listed bool `json:"listed,omitempty"`
}

// VouchList is a list of vouches.
//
// +kubebuilder:object:generate=false
type VouchList struct {
	Items []Vouch `json:"items"`
}

// Offer is a bidder as one requester finds it. Its texts are bounded, and have no control characters.
//
// +kubebuilder:object:generate=false
type Offer struct {
	Bidder string `json:"bidder"`
	// Handle is absent unless it leads back to the bidder.
	Handle string `json:"handle,omitempty"`
	// Operators are the accounts on whose behalf it acts. A vouch for or by one of them counts as the bidder's.
	Operators []string `json:"operators,omitempty"`
	// MaxCPUs and MaxMemoryMiB are the size of its largest VM, where it states them.
	MaxCPUs      int64           `json:"maxCpus,omitempty"`
	MaxMemoryMiB int64           `json:"maxMemoryMiB,omitempty"`
	Endpoints    []OfferEndpoint `json:"endpoints,omitempty"`
	HeartbeatAt  time.Time       `json:"heartbeatAt,omitzero"`
	// Fresh is true while that heartbeat counts.
	Fresh bool `json:"fresh"`
	// OurVouch is the requester's for the bidder, and TheirVouch the bidder's for the requester.
	OurVouch   VouchState `json:"ourVouch"`
	TheirVouch VouchState `json:"theirVouch"`
	// Problem says what stands in the way of a deal, apart from vouches.
	Problem string `json:"problem,omitempty"`
}

// OfferEndpoint is one way to reach a bidder.
//
// +kubebuilder:object:generate=false
type OfferEndpoint struct {
	Kind    string `json:"kind"`
	Address string `json:"address"`
}

// VouchState says whether a deal has the vouch of one of its sides.
type VouchState string

// The states of a vouch. One is not needed under a policy that goes by something else.
const (
	VouchPresent   VouchState = "Present"
	VouchMissing   VouchState = "Missing"
	VouchNotNeeded VouchState = "NotNeeded"
	VouchUnknown   VouchState = "Unknown"
)

// OfferList has the bidders that a requester finds, the most promising first.
//
// +kubebuilder:object:generate=false
type OfferList struct {
	// Account is the requester's DID, which a bidder must vouch for.
	Account string  `json:"account"`
	Items   []Offer `json:"items"`
	// Warning says why bidders may be missing from the list.
	Warning string `json:"warning,omitempty"`
}

// AppCheck is the result of testing a bidder or a requester.
//
// +kubebuilder:object:generate=false
type AppCheck struct {
	// App is a namespace and a name.
	App    string  `json:"app"`
	Kind   AppKind `json:"kind"`
	Checks []Check `json:"checks"`
	// Notes say what the app cannot do as it is set up, and what would change that. They are no failures.
	Notes []string `json:"notes,omitempty"`
}

// AppCheckList has a result for each app.
//
// +kubebuilder:object:generate=false
type AppCheckList struct {
	Items []AppCheck `json:"items"`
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
