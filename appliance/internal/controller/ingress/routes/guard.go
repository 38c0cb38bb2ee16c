package routes

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/tg123/go-htpasswd"
)

// Berth carries out these annotations of ingress-nginx, which most charts write.
const (
	nginxPrefix    = "nginx.ingress.kubernetes.io/"
	authType       = nginxPrefix + "auth-type"
	authSecret     = nginxPrefix + "auth-secret"
	authSecretType = nginxPrefix + "auth-secret-type"
	authRealm      = nginxPrefix + "auth-realm"
	allowList      = nginxPrefix + "allowlist-source-range"
	oldAllowList   = nginxPrefix + "whitelist-source-range"
	denyList       = nginxPrefix + "denylist-source-range"
)

// guarded reports whether Berth can give all the protection that some annotations ask for.
func guarded(asking map[string]string) bool {
	for key, value := range asking {
		// Only one that was too long, or that Berth cannot carry out, has no value here.
		if value == "" || !slices.Contains([]string{authType, authSecret, authSecretType, authRealm, allowList, oldAllowList, denyList}, key) {
			return false
		}
	}
	asksPassword := asking[authType]+asking[authSecret]+asking[authSecretType]+asking[authRealm] != ""
	return len(asking) > 0 && (!asksPassword || asking[authType] == "basic" && asking[authSecret] != "")
}

// A Guard decides which visitors reach a path. It is safe for concurrent use.
type Guard struct {
	allowed, denied []netip.Prefix
	// Realm is empty unless a password is needed.
	Realm string
	users *htpasswd.File
	// known has the sums of the logins that were right, since checking one takes long on purpose.
	known sync.Map
}

// passwordSecret names the Secret with an Ingress's passwords. That is in its own namespace, however it is written.
func passwordSecret(namespace string, annotations map[string]string) SecretKey {
	return SecretKey{namespace, strings.TrimPrefix(annotations[authSecret], namespace+"/")}
}

func newGuard(annotations map[string]string, passwords Secret) (g *Guard, err error) {
	g = new(Guard)
	var errAllowed, errDenied error
	g.allowed, errAllowed = ParseRanges(cmp.Or(annotations[allowList], annotations[oldAllowList]))
	g.denied, errDenied = ParseRanges(annotations[denyList])
	if err := errors.Join(errAllowed, errDenied); err != nil || annotations[authType] == "" {
		return g, err
	}
	lines := passwords["auth"]
	if annotations[authSecretType] == "auth-map" {
		lines = nil
		for _, user := range slices.Sorted(maps.Keys(passwords)) {
			lines = fmt.Appendf(lines, "%s:%s\n", user, passwords[user])
		}
	}
	g.Realm = cmp.Or(annotations[authRealm], "Restricted")
	if g.users, err = parseUsers(lines); err != nil {
		return nil, fmt.Errorf("its Secret %.253s %w", annotations[authSecret], err)
	}
	return g, nil
}

// affordable matches the hashes that take a bounded time to check. The tenant chooses them, and the daemon does the work.
var affordable = regexp.MustCompile(`^[^:]+:(\$2[abxy]\$(0[4-9]|1[0-2])\$|\$apr1\$|\$1\$|\$[56]\$[^=$]*\$|\{S?SHA\})`)

// parseUsers quotes nothing in its errors.
func parseUsers(file []byte) (*htpasswd.File, error) {
	var lines []string
	for line := range bytes.Lines(bytes.TrimPrefix(file, []byte("\ufeff"))) {
		if line = bytes.TrimSpace(line); len(line) == 0 || line[0] == '#' {
			continue
		} else if !affordable.Match(line) {
			return nil, errors.New("has a line that is not a user with a hash: write each with `htpasswd -nB USER`, at a cost of at most 12")
		}
		lines = append(lines, string(line))
	}
	if lines == nil {
		return nil, errors.New("is missing, has more than 64 KiB, or has no user under the key auth")
	}
	systems := []htpasswd.PasswdParser{htpasswd.AcceptMd5, htpasswd.AcceptSha, htpasswd.AcceptBcrypt, htpasswd.AcceptSsha, htpasswd.AcceptCryptSha}
	return htpasswd.NewFromReader(strings.NewReader(strings.Join(lines, "\n")), systems, nil)
}

// ParseRanges reads a list of networks or addresses, with commas between them.
func ParseRanges(list string) (ranges []netip.Prefix, err error) {
	for _, text := range strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(", \t\r\n", r) }) {
		prefix, err := netip.ParsePrefix(text)
		if address, notAddress := netip.ParseAddr(text); notAddress == nil {
			prefix, err = address.Prefix(address.BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("%.64q is not a source range: write it like 192.0.2.0/24", text)
		}
		ranges = append(ranges, prefix)
	}
	return ranges, nil
}

// Admits reports whether a visitor may come from an address.
func (g *Guard) Admits(address netip.Addr) bool {
	holds := func(prefix netip.Prefix) bool { return prefix.Contains(address.Unmap()) }
	return address.IsValid() && !slices.ContainsFunc(g.denied, holds) && (g.allowed == nil || slices.ContainsFunc(g.allowed, holds))
}

func sumOf(user, password string) [sha256.Size]byte {
	return sha256.Sum256([]byte(user + ":" + password))
}

// Knows reports, at once, whether a login has passed Check before.
func (g *Guard) Knows(user, password string) bool {
	_, known := g.known.Load(sumOf(user, password))
	return known
}

// Check reports whether a login is right.
func (g *Guard) Check(user, password string) bool {
	// bcrypt reads no further, so there would be no end to the passwords that pass.
	if len(password) > 72 || !g.users.Match(user, password) {
		return false
	}
	g.known.Store(sumOf(user, password), true)
	return true
}
