package atproto

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"k8s.io/apimachinery/pkg/util/cache"
)

const (
	// tokenLifetime is how long a service token lasts. It is used for half of that.
	tokenLifetime = 5 * time.Minute
	// loginKept is how long a login's tokens serve the next Login of the same account and password.
	loginKept = time.Hour
)

// Account is what logs in to a PDS.
type Account struct {
	// Handle may be a DID.
	Handle string
	// PDS is the server's origin. Empty means the one in the DID document.
	PDS      string
	Password string
}

// Session writes to one account's repo and calls peers in its name. It is safe for concurrent use.
type Session struct {
	*Network
	DID string

	account Account
	client  atomic.Pointer[atclient.APIClient]
	tokens  *cache.LRUExpireCache
}

// Login opens a session, which renews itself. A PDS allows few logins, so it takes up a recent one that still works.
func (n *Network) Login(ctx context.Context, account Account) (*Session, error) {
	account.Handle = strings.TrimPrefix(account.Handle, "@")
	s := &Session{Network: n, account: account, tokens: cache.NewLRUExpireCache(256)}
	if account.PDS == "" {
		found, err := n.Identity(ctx, account.Handle)
		if err != nil {
			return nil, fmt.Errorf("%w; check the handle, or name the account's PDS", err)
		}
		s.account.PDS = found.PDSEndpoint()
	}
	if err := s.reuseLogin(ctx); err != nil {
		return nil, err
	}
	s.DID = s.client.Load().AccountDID.String()
	return s, nil
}

func (s *Session) reuseLogin(ctx context.Context) error {
	earlier, ok := s.limits.sessions.Get(s.account)
	if !ok {
		return s.login(ctx)
	}
	s.use(earlier.(login))
	err := s.client.Load().Get(ctx, "com.atproto.server.getSession", nil, nil)
	if Refused(err) {
		s.limits.sessions.Remove(s.account)
		return s.login(ctx)
	} else if err != nil {
		return fmt.Errorf("log in as %s at %s: %w", s.account.Handle, s.account.PDS, err)
	}
	return nil
}

// A login is the tokens of an account, which several sessions may use at once.
type login struct {
	did  syntax.DID
	auth *atclient.PasswordAuth
}

func (s *Session) use(l login) {
	client := s.Server(s.account.PDS)
	client.AccountDID, client.Auth = &l.did, l.auth
	s.client.Store(client)
}

func (s *Session) login(ctx context.Context) error {
	var answer struct{ AccessJwt, RefreshJwt, DID string }
	// indigo's own login would go through the default client, which has no guard.
	client := s.Server(s.account.PDS)
	ctx = asAccount(ctx, s.account.Handle)
	err := client.Post(ctx, "com.atproto.server.createSession", map[string]string{"identifier": s.account.Handle, "password": s.account.Password}, &answer)
	if err != nil {
		return fmt.Errorf("log in as %s at %s: %w", s.account.Handle, s.account.PDS, err)
	}
	did, err := syntax.ParseDID(answer.DID)
	if err != nil || s.DID != "" && s.DID != answer.DID {
		return fmt.Errorf("log in as %s: the PDS answered for the account %.100q", s.account.Handle, answer.DID)
	}
	made := login{did, &atclient.PasswordAuth{Session: atclient.PasswordSessionData{
		AccessToken: answer.AccessJwt, RefreshToken: answer.RefreshJwt, AccountDID: did, Host: client.Host,
	}}}
	s.limits.sessions.Add(s.account, made, loginKept)
	s.use(made)
	return nil
}

// ErrGrantEnded reports that an account's server no longer takes the grant that a session was opened with.
var ErrGrantEnded = errors.New("the account's grant has ended, so sign in again")

// do logs in again if the session can no longer be refreshed.
func (s *Session) do(ctx context.Context, call func(*atclient.APIClient) error) error {
	err := call(s.client.Load())
	// indigo has no type for a refresh token that is refused, only OAuth's name for that in its text.
	refused := err != nil && strings.HasSuffix(err.Error(), "invalid_grant")
	if name := ErrorName(err); !refused && name != "ExpiredToken" && name != "InvalidToken" && Status(err) != http.StatusUnauthorized {
		return err
	}
	if s.account.Password == "" {
		return fmt.Errorf("%w (%w)", ErrGrantEnded, err)
	}
	if err := s.login(ctx); err != nil {
		return err
	}
	return call(s.client.Load())
}

// Own reads a record of this account.
func (s *Session) Own(ctx context.Context, collection, key string, into any) (Record, error) {
	return read(ctx, s.Server(s.account.PDS), NewURI(s.DID, collection, key), into)
}

type write struct {
	Repo       string `json:"repo"`
	Collection string `json:"collection"`
	Key        string `json:"rkey"`
	Record     Value  `json:"record,omitempty"`
}

func (s *Session) put(ctx context.Context, key string, value Value, body any) (Record, error) {
	ctx = asAccount(ctx, s.DID)
	var stored struct{ CID string }
	err := s.do(ctx, func(pds *atclient.APIClient) error { return pds.Post(ctx, "com.atproto.repo.putRecord", body, &stored) })
	if err != nil {
		return Record{}, fmt.Errorf("write a %s: %w", value.Type(), err)
	}
	return Record{URI: NewURI(s.DID, value.Type(), key), CID: stored.CID, Value: value}, nil
}

// Put stores a struct as a record, in place of any that has the key.
func (s *Session) Put(ctx context.Context, collection, key string, fields any) (Record, error) {
	value, err := NewValue(collection, fields)
	if err != nil {
		return Record{}, err
	}
	return s.put(ctx, key, value, write{s.DID, collection, key, value})
}

// Create stores a record, or returns the one that has the key already: a rewrite would break every reference to it.
func (s *Session) Create(ctx context.Context, key string, value Value) (Record, error) {
	record, err := s.put(ctx, key, value, struct {
		write
		Swap *string `json:"swapRecord"`
	}{write: write{s.DID, value.Type(), key, value}})
	if ErrorName(err) == "InvalidSwap" {
		return s.Own(ctx, value.Type(), key, nil)
	}
	return record, err
}

// Delete removes a record. One that does not exist is no error.
func (s *Session) Delete(ctx context.Context, collection, key string) error {
	ctx = asAccount(ctx, s.DID)
	err := s.do(ctx, func(pds *atclient.APIClient) error {
		return pds.Post(ctx, "com.atproto.repo.deleteRecord", write{Repo: s.DID, Collection: collection, Key: key}, nil)
	})
	if err != nil && ErrorName(err) != "RecordNotFound" {
		return fmt.Errorf("delete a %s: %w", collection, err)
	}
	return nil
}

// Token returns a service token for one method of one audience.
func (s *Session) Token(ctx context.Context, audience, method string) (string, error) {
	key := [2]string{audience, method}
	if token, ok := s.tokens.Get(key); ok {
		return token.(string), nil
	}
	var answer struct{ Token string }
	query := map[string]any{"aud": audience, "lxm": method, "exp": time.Now().Add(tokenLifetime).Unix()}
	err := s.do(ctx, func(pds *atclient.APIClient) error {
		return pds.Get(ctx, "com.atproto.server.getServiceAuth", query, &answer)
	})
	if err != nil {
		// The cause is not wrapped: a status of our own PDS must not pass for the peer's answer.
		return "", errors.New("get a service token: " + err.Error())
	}
	s.tokens.Add(key, answer.Token, tokenLifetime/2)
	return answer.Token, nil
}

// Call invokes a procedure of a peer, with a service token.
func (s *Session) Call(ctx context.Context, origin, audience, method string, input, output any) error {
	token, err := s.Token(ctx, audience, method)
	if err != nil {
		return err
	}
	peer := s.Server(origin)
	peer.Headers.Set("Authorization", "Bearer "+token)
	return peer.Post(ctx, syntax.NSID(method), input, output)
}
