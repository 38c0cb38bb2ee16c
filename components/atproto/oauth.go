package atproto

import (
	"context"
	"errors"
	"fmt"
	"net/url"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/auth/oauth"
	"k8s.io/apimachinery/pkg/util/cache"
)

// The paths that an OAuth client serves on its origin.
const (
	MetadataPath = "/oauth-client-metadata.json"
	KeysPath     = "/oauth/jwks.json"
	CallbackPath = "/oauth/callback"
)

// Client is a confidential OAuth client. Such a client's grants last for months, and a public one's for two weeks.
type Client struct {
	Origin string `json:"origin"`
	// Key is a P-256 private key.
	Key    []byte   `json:"key"`
	Scopes []string `json:"-"`
}

// Grant is an account's leave for a client to act in its name. It is a secret, and changes as it is used.
type Grant struct {
	Client  Client                  `json:"client"`
	Session oauth.ClientSessionData `json:"session"`
}

// DID returns the account that gave the grant.
func (g Grant) DID() string { return g.Session.AccountDID.String() }

// NewClientKey returns a key for a Client.
func NewClientKey() ([]byte, error) {
	key, err := atcrypto.GeneratePrivateKeyP256()
	if err != nil {
		return nil, fmt.Errorf("make an OAuth client's key: %w", err)
	}
	return key.Bytes(), nil
}

func (c Client) config() (*oauth.ClientConfig, error) {
	config := oauth.NewPublicConfig(c.Origin+MetadataPath, c.Origin+CallbackPath, c.Scopes)
	config.UserAgent = "berth"
	key, err := atcrypto.ParsePrivateBytesP256(c.Key)
	if err != nil {
		return nil, fmt.Errorf("read the OAuth client's key: %w", err)
	}
	return &config, config.SetClientSecret(key, "1")
}

// Documents returns what the client serves at MetadataPath and KeysPath.
func (c Client) Documents(name string) (oauth.ClientMetadata, oauth.JWKS, error) {
	config, err := c.config()
	if err != nil {
		return oauth.ClientMetadata{}, oauth.JWKS{}, err
	}
	metadata := config.ClientMetadata()
	metadata.ClientName, metadata.ClientURI, metadata.JWKSURI = &name, &c.Origin, new(c.Origin+KeysPath)
	return metadata, config.PublicJWKS(), nil
}

// SignIn is an authorisation that its user has yet to approve.
type SignIn struct {
	// URL is the page of the account's server that asks them.
	URL string

	client Client
	app    *oauth.ClientApp
}

// StartSignIn asks the server of a handle or a DID for a grant.
func (n *Network) StartSignIn(ctx context.Context, client Client, account string) (*SignIn, error) {
	config, err := client.config()
	if err != nil {
		return nil, err
	}
	// Each sign-in has a store of its own, so that no callback can finish another's. The library's own
	// constructor would bring clients without our guard.
	app := &oauth.ClientApp{
		Client: n.HTTP, Resolver: &oauth.Resolver{Client: n.HTTP, UserAgent: config.UserAgent}, Dir: n.directory, Config: config, Store: oauth.NewMemStore(),
	}
	page, err := app.StartAuthFlow(ctx, account)
	return &SignIn{URL: page, client: client, app: app}, err
}

// ErrDeclined reports that the user did not approve a sign-in.
var ErrDeclined = errors.New("the sign-in was declined")

// Finish takes the query of the request to CallbackPath.
func (s *SignIn) Finish(ctx context.Context, callback url.Values) (Grant, error) {
	session, err := s.app.ProcessCallback(ctx, callback)
	if errors.As(err, new(*oauth.AuthRequestCallbackError)) {
		return Grant{}, ErrDeclined
	} else if err != nil {
		return Grant{}, err
	}
	return Grant{Client: s.client, Session: *session}, nil
}

// Resume opens a session with a grant, and gives save each new state of that. A refresh token works once,
// so a grant must not have two sessions at a time.
func (n *Network) Resume(grant Grant, save func(context.Context, Grant)) (*Session, error) {
	config, errClient := grant.Client.config()
	key, errKey := atcrypto.ParsePrivateMultibase(grant.Session.DPoPPrivateKeyMultibase)
	if err := errors.Join(errClient, errKey); err != nil {
		return nil, fmt.Errorf("use the grant of %s: %w", grant.DID(), err)
	}
	granted := &oauth.ClientSession{
		Client: n.HTTP, Config: config, Data: &grant.Session, DPoPPrivateKey: key,
		PersistSessionCallback: func(ctx context.Context, data *oauth.ClientSessionData) {
			save(context.WithoutCancel(ctx), Grant{Client: grant.Client, Session: *data})
		},
	}
	s := &Session{Network: n, DID: grant.DID(), account: Account{PDS: grant.Session.HostURL}, tokens: cache.NewLRUExpireCache(256)}
	s.client.Store(granted.APIClient())
	return s, nil
}
