// Package channel sends without blocking. It builds everywhere.
package channel

// TrySend sends a value, or drops it if the channel is full.
func TrySend[T any](c chan<- T, value T) {
	select {
	case c <- value:
	default:
	}
}

// Notify leaves a signal in a channel with room for one, unless one is waiting there already.
func Notify(c chan<- struct{}) { TrySend(c, struct{}{}) }
