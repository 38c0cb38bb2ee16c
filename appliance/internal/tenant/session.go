package tenant

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
)

// This file has the bodies of the gateway's routes that are not XRPC. docs/gateway-reference.md lists them.

// Session says who is signed in, and what the gateway offers them.
type Session struct {
	// DID is empty for a token of the operator's.
	DID       string `json:"did"`
	Handle    string `json:"handle,omitempty"`
	Revoked   bool   `json:"revoked"`
	Suspended bool   `json:"suspended"`
	// MaxClusters, MaxStoredBytes and MaxVolumeBytes are -1 if there is no limit.
	MaxClusters    int64 `json:"maxClusters"`
	MaxStoredBytes int64 `json:"maxStoredBytes"`
	MaxVolumeBytes int64 `json:"maxVolumeBytes"`
	// SSH is the URL of the gateway's SshGateway, if it has one.
	SSH string `json:"ssh,omitempty"`
}

// Account names one by its handle or its DID.
type Account struct {
	Handle string `json:"handle"`
}

// Redirect is where a browser goes next.
type Redirect struct {
	URL string `json:"url"`
}

// Login is a command line's sign-in. Its user opens URL and confirms Code there, while it polls with Secret.
type Login struct {
	URL    string `json:"url,omitempty"`
	Code   string `json:"code,omitempty"`
	Secret string `json:"secret,omitempty"`
}

// LoginResult has no token until the user has confirmed.
type LoginResult struct {
	Token string `json:"token,omitempty"`
	DID   string `json:"did,omitempty"`
}

// Bidders are those that a gateway asks for VMs.
type Bidders struct {
	Items []Bidder `json:"items"`
}

// Bidder is a seller of VMs, and whether the caller vouches for it.
type Bidder struct {
	DID     string `json:"did"`
	Vouched bool   `json:"vouched"`
}

// SSHKeys are those that an account's repo claims.
type SSHKeys struct {
	Items []SSHKey `json:"items"`
}

// SSHKey is a public key. ID is the key of its record.
type SSHKey struct {
	ID string `json:"id,omitempty"`
	// Key is a line of authorized_keys.
	Key         string `json:"key"`
	Fingerprint string `json:"fingerprint,omitempty"`
}

const tokenPrefix = "berth1."

// Token is what a client needs to reach a gateway and be let in.
type Token struct {
	URL    string `json:"url"`
	Secret string `json:"secret"`
	// Address and CA are set for a gateway that no DNS or public authority knows.
	Address string `json:"address,omitempty"`
	CA      string `json:"ca,omitempty"`
	// ID is set if URL is a control API's, and not a gateway's.
	ID string `json:"id,omitempty"`
}

// Direct reports whether the token is for a control API.
func (t Token) Direct() bool { return t.ID != "" }

// Encode returns the token as BERTH_TOKEN and Authorization: Bearer carry it.
func (t Token) Encode() string {
	text, _ := json.Marshal(t) // nothing in it can fail
	return tokenPrefix + base64.RawURLEncoding.EncodeToString(text)
}

// IsToken tells one of these from a service token.
func IsToken(text string) bool { return strings.HasPrefix(text, tokenPrefix) }

// ParseToken reads what Encode wrote.
func ParseToken(text string) (t Token, err error) {
	encoded, ours := strings.CutPrefix(strings.Trim(text, "\ufeff \t\r\n"), tokenPrefix)
	plain, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ours || err != nil || json.Unmarshal(plain, &t) != nil || t.Secret == "" || !strings.HasPrefix(t.URL, "https://") {
		return Token{}, errors.New("this is not a whole token: copy the line that `berth token create` printed")
	}
	return t, nil
}
