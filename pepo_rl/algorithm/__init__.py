"""The method as pure functions: rewards to advantages, advantages to credit, credit to loss."""
