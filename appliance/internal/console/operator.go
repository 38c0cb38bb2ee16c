//go:build linux

package console

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/samesite"
	"github.com/berth/berth/components/atproto/xrpc"
)

// OperatorPath starts every path of the operator's console.
const OperatorPath = "/operator/"

const (
	operatorCookie = samesite.CookiePrefix + "operator"
	linkLife       = 5 * time.Minute
	sessionLife    = 12 * time.Hour
	recordsTimeout = 20 * time.Second
)

// NewLink returns one for the console at an origin. Its secret is in the fragment, which no preview of a link fetches.
func NewLink(ctx context.Context, book *records.Records, origin string) (api.ConsoleLink, error) {
	token := records.Token{Kind: records.LinkToken}
	secret, err := book.AddToken(ctx, &token, linkLife)
	return api.ConsoleLink{URL: origin + OperatorPath + "#/link/" + secret, ExpiresAt: token.ExpiresAt}, err
}

type operator struct {
	book      *records.Records
	addresses *xrpc.Limiter
}

// Operator serves the operator's pages and, to a browser that has used a link, the routes of data under api/.
func Operator(book *records.Records, data http.Handler) http.Handler {
	o, mux := operator{book, xrpc.NewLimiter(20, 200)}, http.NewServeMux()
	mountPages(mux, OperatorPath, "operator.html")
	mux.Handle("POST "+OperatorPath+"session", o.guarded(o.enter, nil))
	mux.Handle("DELETE "+OperatorPath+"session", o.guarded(o.leave, nil))
	mux.Handle(OperatorPath+"api/", o.guarded(func(_ http.ResponseWriter, r *http.Request) error {
		_, err := o.session(r)
		return err
	}, http.StripPrefix(OperatorPath+"api", data)))
	return mux
}

// guarded passes a request from the console's own pages through a step, and on to next if there is one.
func (o operator) guarded(step func(http.ResponseWriter, *http.Request) error, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cross-Origin-Resource-Policy", "same-origin")
		if err := samesite.Check(r); err != nil {
			xrpc.WriteError(w, http.StatusForbidden, "Forbidden", err.Error())
			return
		}
		if address, _, _ := net.SplitHostPort(r.RemoteAddr); o.addresses.Admit(address) != nil {
			xrpc.WriteError(w, http.StatusTooManyRequests, "RateLimitExceeded", "too many requests come from this address: wait a moment")
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), recordsTimeout)
		defer cancel()
		switch err := step(w, r.WithContext(ctx)); {
		case errors.Is(err, records.ErrNoToken):
			xrpc.WriteError(w, http.StatusUnauthorized, "Unauthorized", "the link was used, or it or the session has expired: run `berth console`")
		case err != nil:
			xrpc.WriteError(w, http.StatusServiceUnavailable, "Unavailable", "the database does not answer: run `berth status`")
		case next != nil:
			next.ServeHTTP(w, r)
		default:
			xrpc.WriteJSON(w, http.StatusOK, struct{}{})
		}
	})
}

func (o operator) enter(w http.ResponseWriter, r *http.Request) error {
	var link struct {
		Secret string `json:"secret"`
	}
	if json.NewDecoder(io.LimitReader(r.Body, 1<<10)).Decode(&link) != nil {
		return records.ErrNoToken
	}
	if err := o.book.TakeLink(r.Context(), link.Secret); err != nil {
		return err
	}
	secret, err := o.book.AddToken(r.Context(), &records.Token{Kind: records.OperatorToken}, sessionLife)
	if err == nil {
		http.SetCookie(w, samesite.Cookie(operatorCookie, secret, sessionLife))
	}
	return err
}

func (o operator) session(r *http.Request) (records.Token, error) {
	cookie, err := r.Cookie(operatorCookie)
	if err != nil {
		return records.Token{}, records.ErrNoToken
	}
	token, err := o.book.Token(r.Context(), "", cookie.Value)
	if err == nil && token.Kind != records.OperatorToken {
		err = records.ErrNoToken
	}
	return token, err
}

func (o operator) leave(w http.ResponseWriter, r *http.Request) error {
	token, err := o.session(r)
	if err != nil {
		return err
	}
	http.SetCookie(w, samesite.Cookie(operatorCookie, "", -time.Second))
	return o.book.DropToken(r.Context(), token)
}
