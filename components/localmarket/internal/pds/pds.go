//go:build linux

// Package pds is a personal data server with what the market's apps need: sessions by password, service tokens,
// and records. It has no blobs, no OAuth and no sign-up; its accounts are made in process.
package pds

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"strings"
	"sync"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/localmarket/internal/plc"
	"github.com/berth/berth/components/localmarket/internal/repos"
)

// Server is one PDS. Its fields must not change after the first use.
type Server struct {
	// Name sets its repositories apart in the store.
	Name string
	// Origin is in each account's first operation, from which its DID follows.
	Origin string
	// Seed is the secret that every key and password follows from, so that the database holds none.
	Seed        []byte
	Store       *repos.Store
	Directory   *plc.Directory
	Invitations *Invitations

	creating sync.Mutex
}

func (s *Server) derive(purpose string, handle syntax.Handle) []byte {
	mac := hmac.New(sha256.New, s.Seed)
	mac.Write([]byte(s.Name + "\x00" + purpose + "\x00" + handle.String()))
	return mac.Sum(nil)
}

func (s *Server) key(purpose string, handle syntax.Handle) (atcrypto.PrivateKey, error) {
	return atcrypto.ParsePrivateBytesK256(s.derive(purpose, handle))
}

// Password returns an account's own password, which never leaves this machine.
func (s *Server) Password(handle syntax.Handle) string { return s.password(handle, "") }

func (s *Server) password(handle syntax.Handle, invitation string) string {
	return hex.EncodeToString(s.derive("password"+invitation, handle)[:16])
}

// Invite returns a new password for another machine, which replaces the last such one.
func (s *Server) Invite(ctx context.Context, handle syntax.Handle) (string, error) {
	id, err := s.Invitations.renew(ctx, handle)
	if err != nil {
		return "", err
	}
	return s.password(handle, id), nil
}

// Account returns the DID of a handle's account, whose document then names origin as its PDS. It makes the account if need be.
func (s *Server) Account(ctx context.Context, handle syntax.Handle, origin string) (syntax.DID, error) {
	s.creating.Lock()
	defer s.creating.Unlock()
	account, err := s.Store.Find(ctx, s.Name, handle.AtIdentifier())
	if repos.Missing(err) {
		account = repos.Account{Handle: handle, PDS: s.Name}
		account.DID, err = s.create(ctx, handle)
	}
	if err != nil {
		return "", err
	}
	return account.DID, s.move(ctx, account, origin)
}

func services(origin string) map[string]plc.Service {
	return map[string]plc.Service{"atproto_pds": {Type: "AtprotoPersonalDataServer", Endpoint: origin}}
}

// move gives an account's DID an operation with another origin, unless it has that one.
func (s *Server) move(ctx context.Context, account repos.Account, origin string) error {
	op, err := s.Directory.Last(ctx, account.DID)
	if err != nil || maps.Equal(op.Services, services(origin)) {
		return err
	}
	prev, errPrev := op.CID()
	rotation, errKey := s.key("rotation", account.Handle)
	if err := errors.Join(errPrev, errKey); err != nil {
		return err
	}
	op.Prev, op.Services = &prev, services(origin)
	if err := op.Sign(rotation); err != nil {
		return fmt.Errorf("sign the move to %s: %w", origin, err)
	}
	if err := s.Directory.Submit(ctx, account.DID, op); err != nil {
		return err
	}
	return s.Store.AnnounceIdentity(ctx, account)
}

func (s *Server) create(ctx context.Context, handle syntax.Handle) (syntax.DID, error) {
	signing, signingName, err := s.namedKey("signing", handle)
	if err != nil {
		return "", err
	}
	rotation, rotationName, err := s.namedKey("rotation", handle)
	if err != nil {
		return "", err
	}
	genesis := plc.Operation{
		Type: plc.OperationType, RotationKeys: []string{rotationName}, VerificationMethods: map[string]string{"atproto": signingName},
		AlsoKnownAs: []string{"at://" + handle.String()},
		Services:    services(s.Origin),
	}
	if err := genesis.Sign(rotation); err != nil {
		return "", fmt.Errorf("sign the first operation: %w", err)
	}
	did, err := genesis.DID()
	if err != nil {
		return "", err
	}
	// An attempt that was cut short may have registered it.
	if _, unknown := s.Directory.Document(ctx, did); unknown != nil {
		if err := s.Directory.Submit(ctx, did, genesis); err != nil {
			return "", err
		}
	}
	return did, s.Store.Create(ctx, repos.Account{DID: did, Handle: handle, PDS: s.Name}, signing)
}

func (s *Server) namedKey(purpose string, handle syntax.Handle) (atcrypto.PrivateKey, string, error) {
	key, err := s.key(purpose, handle)
	if err != nil {
		return nil, "", err
	}
	public, err := key.PublicKey()
	if err != nil {
		return nil, "", err
	}
	return key, public.DIDKey(), nil
}

// Handler serves the PDS, and its handles' own hosts. Subscriptions end with serving.
func (s *Server) Handler(serving context.Context, log *slog.Logger) http.Handler {
	mux := xrpc.NewMux(log)
	s.Store.Mount(serving, mux, s.Name)
	mux.Procedure("server.createSession", s.createSession)
	mux.Procedure("server.refreshSession", s.refreshSession)
	mux.Query("server.getSession", s.as(func(_ *http.Request, a repos.Account) (any, error) { return describe(a), nil }))
	mux.Query("server.getServiceAuth", s.as(s.getServiceAuth))
	mux.Procedure("repo.createRecord", s.as(s.write(create)))
	mux.Procedure("repo.putRecord", s.as(s.write(put)))
	mux.Procedure("repo.deleteRecord", s.as(s.write(remove)))
	mux.Query("repo.getRecord", s.of(s.getRecord))
	mux.Query("repo.listRecords", s.of(s.listRecords))
	mux.Query("repo.describeRepo", s.of(s.describeRepo))
	mux.Query("identity.resolveHandle", func(r *http.Request) (any, error) {
		did, err := s.resolve(r.Context(), r.URL.Query().Get("handle"))
		return map[string]syntax.DID{"did": did}, err
	})
	mux.Route("GET /.well-known/atproto-did", func(r *http.Request) (any, error) {
		host, _, _ := strings.Cut(r.Host, ":")
		did, err := s.resolve(r.Context(), host)
		return did.String(), err
	})
	return mux
}

// resolve knows the handles of the whole market.
func (s *Server) resolve(ctx context.Context, text string) (syntax.DID, error) {
	handle, err := syntax.ParseHandle(text)
	if err != nil {
		return "", xrpc.Invalid("handle: %.200s", err)
	}
	account, err := s.Store.Find(ctx, "", handle.AtIdentifier())
	if repos.Missing(err) {
		err = xrpc.Refuse("HandleNotFound", "no account of this market has the handle %s", handle)
	}
	return account.DID, err
}
