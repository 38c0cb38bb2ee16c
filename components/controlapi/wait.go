package controlapi

import "context"

// Wait returns why the server has stopped, or nil when ctx ends first.
func (s *Server) Wait(ctx context.Context) error {
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
		return nil
	}
}
