// Package refusal is the error by which a server turns a request down. It builds everywhere.
//
// A refusal's message is written for the caller, so a handler may send it. Any other error may hold internal details.
package refusal

import (
	"errors"
	"fmt"
)

// Error is a refusal. Its JSON form is XRPC's error body.
type Error struct {
	// Status is the HTTP status code.
	Status int `json:"-"`
	// Name is the error's name in protocols that have one, such as XRPC's InvalidRequest.
	Name    string `json:"error"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// New returns a refusal with an HTTP status code.
func New(status int, format string, args ...any) error { return Named(status, "", format, args...) }

// Named returns a refusal that also has a name.
func Named(status int, name, format string, args ...any) error {
	return &Error{Status: status, Name: name, Message: fmt.Sprintf(format, args...)}
}

// As returns the refusal in err's chain, or nil.
func As(err error) *Error {
	found, _ := errors.AsType[*Error](err)
	return found
}
