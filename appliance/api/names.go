package api

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// OperatorNamespace holds the operator's own objects.
	OperatorNamespace = "default"
	// OperatorSubject owns a cluster that has no account.
	OperatorSubject = "berth:operator"
	// OperatorLabel marks a cluster that the operator made for an account, and so may name without its owner.
	OperatorLabel = Group + "/made-by-operator"

	// maxDID keeps the owner's ServiceAccount name, which is the DID in base32, within Kubernetes' 253 characters.
	maxDID = 155
)

// Namespace returns the namespace of an account's objects. The empty account is the operator's.
func Namespace(account string) string {
	if account == "" || account == OperatorSubject {
		return OperatorNamespace
	}
	sum := sha256.Sum256([]byte(account))
	return "account-" + hex.EncodeToString(sum[:16])
}

// CheckName returns an error unless name can be a cluster's.
func CheckName(name string) error {
	if len(validation.IsDNS1123Label(name)) > 0 {
		return fmt.Errorf("%.80q is not a cluster name: use 1 to 63 lowercase letters, digits and dashes, with a letter or digit at each end", name)
	}
	return nil
}

// CheckDID returns an error unless did can be an account's.
func CheckDID(did string) error {
	if ok, _ := regexp.MatchString(`^did:[a-z]+:[a-zA-Z0-9._:%-]*[a-zA-Z0-9._-]$`, did); !ok || len(did) > maxDID {
		return fmt.Errorf("%.80q is not a DID of at most %d characters: write it like did:web:example.org", did, maxDID)
	}
	return nil
}

// IsHandle reports whether an account that ParseAccount returned is named by its handle.
func IsHandle(account string) bool { return !strings.HasPrefix(account, "did:") }

// ParseAccount returns a DID, or a handle in the form that objects carry: in lowercase, and without an @.
func ParseAccount(text string) (string, error) {
	// A handle that is copied from a profile page comes with invisible marks of its direction.
	account := strings.TrimFunc(text, func(r rune) bool { return r == '@' || unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
	if !IsHandle(account) {
		return account, CheckDID(account)
	}
	account = strings.ToLower(account)
	if ok, _ := regexp.MatchString(`^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\.)+[a-z]([-a-z0-9]{0,61}[a-z0-9])?$`, account); !ok || len(account) > 253 {
		return "", fmt.Errorf("%.80q is neither a handle nor a DID: write it like name.bsky.social or did:web:example.org", text)
	}
	return account, nil
}

// IsPolicy reports whether name is that of a built-in policy.
func IsPolicy(name string) bool {
	ok, _ := regexp.MatchString(`^((bidder-|requester-)?(tangled-vouch|only-me|mutuals)|open|under-4-cpus|bid-payload)$`, name)
	return ok
}
