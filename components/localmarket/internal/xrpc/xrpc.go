// Package xrpc is the server's side of XRPC's conventions, for the services of a local market.
package xrpc

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
)

// MaxBody is the largest request.
const MaxBody = 2 << 20

// Error is a refusal that the caller is told.
type Error struct {
	Status  int    `json:"-"`
	Name    string `json:"error"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Refuse returns a 400 with an error's name.
func Refuse(name, format string, args ...any) error {
	return &Error{Status: http.StatusBadRequest, Name: name, Message: fmt.Sprintf(format, args...)}
}

// Invalid returns the refusal of a malformed request.
func Invalid(format string, args ...any) error { return Refuse("InvalidRequest", format, args...) }

// CAR is an answer that is a content archive, not JSON.
type CAR []byte

// Mux routes one service's requests.
type Mux struct {
	*http.ServeMux
	Log *slog.Logger
}

// NewMux returns a service with no methods.
func NewMux(log *slog.Logger) Mux {
	m := Mux{http.NewServeMux(), log}
	m.Route("/xrpc/", func(r *http.Request) (any, error) {
		return nil, &Error{http.StatusNotImplemented, "MethodNotImplemented", fmt.Sprintf("a local market does not serve %s %.100s", r.Method, r.URL.Path)}
	})
	return m
}

// Query serves a method of com.atproto by GET.
func (m Mux) Query(method string, answer func(*http.Request) (any, error)) {
	m.Route("GET /xrpc/com.atproto."+method, answer)
}

// Procedure serves a method of com.atproto by POST.
func (m Mux) Procedure(method string, answer func(*http.Request) (any, error)) {
	m.Route("POST /xrpc/com.atproto."+method, answer)
}

// Route serves a pattern. A string is sent as text.
func (m Mux) Route(pattern string, answer func(*http.Request) (any, error)) {
	m.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, MaxBody)
		body, err := answer(r)
		if err != nil {
			m.Fail(w, r, err)
			return
		}
		switch body := body.(type) {
		case CAR:
			w.Header().Set("Content-Type", "application/vnd.ipld.car")
			_, _ = w.Write(body)
		case string:
			w.Header().Set("Content-Type", "text/plain")
			_, _ = w.Write([]byte(body))
		default:
			send(w, http.StatusOK, body)
		}
	})
}

// Fail answers with an error. The cause of one that is no refusal goes only to the log.
func (m Mux) Fail(w http.ResponseWriter, r *http.Request, err error) {
	refusal, ok := errors.AsType[*Error](err)
	if !ok {
		if r.Context().Err() == nil {
			m.Log.Error("a request failed", "route", r.Pattern, "err", err)
		}
		refusal = &Error{http.StatusInternalServerError, "InternalServerError", "the daemon's log has the cause"}
	}
	send(w, refusal.Status, refusal)
}

func send(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

// Input reads a request's JSON.
func Input[T any](r *http.Request) (input T, err error) {
	if err = json.NewDecoder(r.Body).Decode(&input); errors.As(err, new(*http.MaxBytesError)) {
		return input, &Error{http.StatusRequestEntityTooLarge, "PayloadTooLarge", "a request has at most 2 MiB"}
	} else if err != nil {
		return input, Invalid("the body is not the JSON that this method takes: %v", err)
	}
	return input, nil
}

// Param reads a required parameter with one of the syntax package's parsers.
func Param[T any](r *http.Request, name string, parse func(string) (T, error)) (T, error) {
	value, err := parse(r.URL.Query().Get(name))
	if err != nil {
		return value, Invalid("%s: %.200s", name, err)
	}
	return value, nil
}

// Number reads an optional parameter from least to most.
func Number(r *http.Request, name string, unset, least, most int64) (int64, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return unset, nil
	}
	value, err := strconv.ParseInt(text, 10, 64)
	if err != nil || value < least || value > most {
		return 0, Invalid("%s must be a whole number from %d to %d", name, least, most)
	}
	return value, nil
}
